"""One pass over some windows or chunks of audio, whose result is each one's token ids."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from ..devices.memory import memory_errors
from ..engine.request import DETECT, AudioWindow, Media, WindowOptions
from ..engine.step import AudioTokens, EncodeBatch
from ..graph.tower import Tower
from ..layers.cross_attention import attending_to
from ..model_info.speech import end_tokens
from .inputs import Arrays, as_tensors, input_device

_USUAL_NEW_TOKENS = 256  # as in transformers' pipeline
_LEAST_LOGPROB = -9999.0  # a result must be finite


class FrameRunner:
    """Gives each frame its likeliest label. Clips run alone, since padding would change them."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self.model, self._dtype = model, dtype

    def execute(self, step: EncodeBatch) -> list[AudioTokens]:
        with torch.inference_mode(), memory_errors():
            return [self._label_frames(clip.arrays) for clip in step.media]

    def close(self) -> None:
        pass

    def _label_frames(self, clip: Arrays) -> AudioTokens:
        logits = self.model(**as_tensors([clip], input_device(self.model), self._dtype)).logits[0]
        logprobs, blank = logits.float().log_softmax(-1), self.model.config.pad_token_id or 0
        best = logprobs.amax(-1).masked_fill(~logits.isfinite().all(-1), torch.nan)
        parts = logits.argmax(-1), best, logprobs[:, blank].clone()
        return AudioTokens(*(part.cpu().numpy() for part in parts))


class _Likelihoods:
    """A logits processor that notes the log-probability of each token that a search may choose.
    `generate` would keep all the scores, which take hundreds of megabytes for a window."""

    def __init__(self, rows: int, candidates: int) -> None:
        self._rows, self._candidates = rows, candidates
        self._noted: dict[tuple[int, bytes], dict[int, float]] = {}

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        best = scores.float().log_softmax(-1).topk(min(self._candidates, scores.shape[1]))
        beams = len(tokens) // self._rows
        noted = zip(tokens.cpu().numpy(), best.indices.tolist(), best.values.tolist(), strict=True)
        for beam, (before, ids, logprobs) in enumerate(noted):
            self._noted[beam // beams, before.tobytes()] = dict(zip(ids, logprobs, strict=True))
        return scores

    def mean(self, row: int, tokens: np.ndarray, start: int, ends: Sequence[int]) -> float:
        """Of those from `start`, up to and with the end of text."""
        logprobs = []
        for at in range(start, len(tokens)):
            noted = self._noted[row, tokens[:at].tobytes()]
            logprobs.append(noted.get(tokens[at], min(noted.values())))  # if it tied with the last
            if tokens[at] in ends:
                break
        return float(np.mean(logprobs))


class WindowRunner:
    """Writes each window's tokens after its prompt, by transformers' own search and rules. A
    window that is not `scored` has zeros for its log-probability and its chance of no speech."""

    def __init__(
        self, model: PreTrainedModel, declared: GenerationConfig, dtype: torch.dtype
    ) -> None:
        self.model, self._dtype = model, dtype
        self._encoder, self._declared = model.get_encoder(), declared
        model.generation_config = GenerationConfig()  # `generate` would fill gaps from it
        self._languages = sorted(getattr(declared, "lang_to_id", {}).values())
        self.graph: Tower | None = None  # of its encoder
        self.shared = list[torch.nn.Module]()  # layers of cross attention that all beams share

    def execute(self, step: EncodeBatch) -> list[AudioTokens]:
        alike, written = defaultdict(list), dict[Media, AudioTokens]()
        for window in cast(tuple[AudioWindow, ...], step.media):
            alike[len(window.prompt), window.options].append(window)
        with torch.inference_mode(), memory_errors():
            for (_, options), windows in alike.items():
                written.update(zip(windows, self._write(windows, options), strict=True))
        return [written[window] for window in step.media]

    def close(self) -> None:
        pass

    def encode(self, features: np.ndarray) -> Tensor:
        """A window at a time, which is as fast and takes less memory."""
        given = torch.from_numpy(features).to(input_device(self._encoder), self._dtype)
        runs = (partial(self.encode_stock, window) for window in given.split(1))
        return torch.cat([self.graph(run).to(self._dtype) if self.graph else run() for run in runs])

    def encode_stock(self, window: Tensor) -> Tensor:
        return self._encoder(window).last_hidden_state

    def logits(self, encoded: Tensor, tokens: Tensor) -> Tensor:
        """Of the token that follows each row of `tokens`."""
        given = BaseModelOutput(encoded)
        output = self.model(encoder_outputs=given, decoder_input_ids=tokens, use_cache=False)
        return output.logits[:, -1]

    def _write(self, windows: list[AudioWindow], options: WindowOptions) -> list[AudioTokens]:
        encoded = self.encode(np.concatenate([each.arrays["input_features"] for each in windows]))
        device = input_device(self.model)
        prompts = torch.tensor([window.prompt for window in windows], device=device)
        spoiled = torch.zeros(len(prompts), dtype=torch.bool, device=device)

        def watch(_: Tensor, scores: Tensor) -> Tensor:
            spoiled.logical_or_(scores[:, -1].isnan().view(len(spoiled), -1).any(1).to(device))
            return scores

        start, ends = prompts.shape[1], end_tokens(self._declared)
        config, rules = self._config(start, options.beams), list[Any]([watch])
        if options.timestamps:
            single = copy.copy(config)
            single.eos_token_id = ends[0]
            rules.append(transformers.WhisperTimeStampLogitsProcessor(single, start))
        if options.scored:
            rules.append(likelihoods := _Likelihoods(len(prompts), (1 + len(ends)) * options.beams))
        scores = torch.zeros(len(prompts), 2)
        with attending_to(encoded, self.shared):
            # `generate` copies what it is passed for each beam.
            passed = encoded[:, :1] if self.shared else encoded
            if (unknown := prompts == DETECT).any():
                prompts = prompts.where(~unknown, self._detect_language(passed))
            # The model's own `generate` would go on to further windows, which are further steps.
            tokens = transformers.GenerationMixin.generate(
                self.model,
                generation_config=config,
                logits_processor=transformers.LogitsProcessorList(rules),
                encoder_outputs=BaseModelOutput(passed),
                decoder_input_ids=prompts,
            )
            if options.scored:
                after = self.logits(passed, prompts[:, : options.context + 1]).float().softmax(-1)
                scores[:, 1] = after[:, config.no_timestamps_token_id - 1].cpu()
                for row in np.flatnonzero(~spoiled.cpu().numpy()).tolist():
                    scores[row, 0] = likelihoods.mean(row, tokens[row].cpu().numpy(), start, ends)
        found = scores.clamp(min=_LEAST_LOGPROB).masked_fill(spoiled[:, None].cpu(), torch.nan)
        return list(map(AudioTokens, tokens.cpu().numpy(), *found.numpy().T[..., None]))

    def _detect_language(self, encoded: Tensor) -> Tensor:
        """[rows, 1]: the token of each window's language."""
        languages = torch.tensor(self._languages, device=input_device(self.model))
        start = languages.new_full((len(encoded), 1), self._declared.decoder_start_token_id)
        logits = self.logits(encoded, start).to(languages.device)
        return languages[logits[:, languages].argmax(-1, keepdim=True)]

    def _config(self, prompt: int, beams: int) -> GenerationConfig:
        config, limit = copy.copy(self._declared), self.model.config.max_target_positions
        length = config.max_length and config.max_length - max(0, prompt - (limit // 2 - 1))
        new = config.max_new_tokens or max(1, length or _USUAL_NEW_TOKENS)
        config.max_length, config.max_new_tokens = None, min(new, limit - prompt)
        config.num_beams, config.do_sample, config.num_return_sequences = beams, False, 1
        config.temperature = None  # Whisper's own `generate` reads none from here
        config.return_dict_in_generate, config.cache_implementation = False, None
        return config
