"""OpenVINO GenAI, which reads a GGUF file, and OpenVINO with NNCF for encoders."""

import logging
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from .harness import Probed, remembering
from .stock_encoders import Columns, Encoder, make_batches, run_batches, stock_network
from .workloads import Generate, Rows, shared_length


def computes_in_bfloat16() -> bool:
    """It does by default wherever the processor has such instructions."""
    import openvino as ov

    return bool(ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.bf16)


def _arithmetic(exact: bool) -> dict[str, str]:
    """Otherwise it computes in the fastest type, and keeps its KV cache in 8 bits."""
    if exact:
        return {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    return {"INFERENCE_PRECISION_HINT": "bf16" if computes_in_bfloat16() else "f32"}


def openvino_genai(name: str, path: Path, exact: bool) -> Generate:
    import openvino as ov
    import openvino_genai as genai
    from tokenizers import Tokenizer

    tokenizer, scheduler = Tokenizer.from_pretrained(name), genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = 512
    scheduler.cache_size = 1  # GB
    pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", _arithmetic(exact))

    def run(rows: Rows) -> int:
        prompts = [ov.Tensor(np.array([tokenizer.encode(row["prompt"]).ids])) for row in rows]
        configs = [
            genai.GenerationConfig(max_new_tokens=row["max_tokens"], ignore_eos=True)
            for row in rows
        ]
        outputs = [result.m_generation_ids[0] for result in pipeline.generate(prompts, configs)]
        tokenizer.decode_batch(outputs)  # the others give text, so it must too
        return sum(map(len, outputs))

    def generate(rows: Rows) -> int:
        """Its prefix cache serves only rows that come after the prefix has been computed."""
        shared = len(rows) > 1 and shared_length([row["prompt"] for row in rows]) > 100
        return run(rows[:1]) + run(rows[1:]) if shared else run(rows)

    return generate


def convert_encoder(folder: Path, encoder: Encoder, calibration: Columns) -> None:
    """Writes float.xml, and int8.xml with NNCF's static quantization for transformers."""
    import nncf
    import openvino as ov
    import torch

    nncf.set_log_level(logging.ERROR)
    batches = [arrays for _, arrays in make_batches(encoder)(calibration)]
    example = tuple(map(torch.from_numpy, batches[0]))
    shapes = [[-1, *x.shape[1:]] if x.is_floating_point() else [-1, -1] for x in example]
    with warnings.catch_warnings(action="ignore"):  # of tracing; the loss shows a wrong trace
        model = ov.convert_model(stock_network(encoder), example_input=example, input=shapes)
    ov.save_model(model, folder / "float.xml", compress_to_fp16=False)
    kind, data = nncf.ModelType.TRANSFORMER, nncf.Dataset(batches)
    with redirect_stdout(sys.stderr):  # its progress bars
        quantized = nncf.quantize(model, data, model_type=kind, subset_size=len(batches))
    ov.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)


def openvino_encoder(encoder: Encoder, path: Path, exact: bool) -> Probed:
    import openvino as ov

    network = ov.Core().compile_model(path, "CPU", _arithmetic(exact))
    batches = make_batches(encoder)
    return remembering(lambda rows: run_batches(lambda arrays: network(arrays)[0], batches(rows)))
