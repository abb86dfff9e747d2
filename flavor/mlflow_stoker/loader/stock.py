"""The passes that start a model from its own class, for each kind of model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..backends.backend import OptionalPass
from ..model_info.checkpoint import Kind
from . import cache_passes as cache
from . import decoder_passes as decoder
from . import dual_encoder_passes as dual
from . import encoder_decoder_passes as encoder_decoder
from . import micro_batch_passes as micro
from .arithmetic import check_arithmetic
from .packing import pack_weights
from .passes import Load, Pass
from .weights import read_weights


def _optional(name: OptionalPass, run: Pass) -> Pass:
    return lambda load: run(load) if name in load.backend.passes else None


READ = (read_weights, pack_weights)
SERVE = (
    cache.allocate_cache,
    _optional("capture_cuda_graphs", cache.capture_cuda_graphs),
    _optional("overlap_steps", cache.overlap_steps),
    cache.warm_up,
)
_CONTINUOUS = (
    decoder.survey_attention,
    cache.check_attention_kernels,
    decoder.check_continuous_batching,
    cache.check_cache_size,
    decoder.check_images,
    decoder.attach_lora,
    _optional("compile_decoder", decoder.compile_decoder),
    *SERVE,
)
_ENCODER_DECODER = (encoder_decoder.compile_halves, cache.check_cache_size, *SERVE)
_GENERATE = (
    _optional("fuse_norms", micro.fuse_norms),
    micro.probe_generate,
    micro.choose_batching,
    micro.warm_up_generate,
)
_BATCHES_OF_TEXT = (
    _optional("fuse_norms", micro.fuse_norms),
    micro.choose_batching,
    micro.warm_up_encoder,
    _optional("capture_cuda_graphs", micro.capture_encoder),
    _optional("overlap_steps", cache.overlap_steps),
)
_TEXT_ENCODER = (
    micro.probe_encoder,
    _optional("compile_encoder", micro.compile_encoder),
    *_BATCHES_OF_TEXT,
)
_IMAGE_ENCODER = (
    micro.probe_image_encoder,
    _optional("compile_encoder", micro.compile_image_encoder),
    micro.choose_batching,
    micro.warm_up_image_encoder,
)
_DUAL_ENCODER = (
    dual.probe_texts,
    partial(dual.add_images, _IMAGE_ENCODER),
    _optional("compile_encoder", dual.compile_texts),
    *_BATCHES_OF_TEXT,
    dual.count_padding,
)
_CTC = (micro.start_ctc,)


def passes_for(load: Load[Any]) -> Sequence[Pass]:
    return check_arithmetic, *_of_its_kind(load)


def _of_its_kind(load: Load[Any]) -> Sequence[Pass]:
    model = load.report
    match model.kind, model.modality:
        case Kind.ENCODER, "text":
            return _DUAL_ENCODER if load.spec.dual else _TEXT_ENCODER
        case Kind.ENCODER, "image":
            return _IMAGE_ENCODER
        case Kind.ENCODER, "audio":
            return _CTC
        case Kind.ENCODER_DECODER, _ if model.path == "continuous":
            return _ENCODER_DECODER
    return _CONTINUOUS if model.path == "continuous" else _GENERATE
