"""What the generation config says of each window: the tokens that begin its text, and when it is
taken for silence."""

from dataclasses import replace

from ...engine.request import Request, Rules, Sampling, Timestamps
from ...errors import CheckpointError, InputError
from ...generation.decoding import Decoding
from ...model_info.checkpoint import Checkpoint
from ...model_info.speech import USUAL_BEAMS, end_tokens
from ...params import SamplingParams, SpeechParams
from ...preprocess.tokenizer import require_text
from ...validation import nearest

DETECT = -1  # stands in a prompt for the token of the language that is detected
_USUAL_NEW_TOKENS = 256  # as in transformers' pipeline


class Prompts:
    def __init__(self, checkpoint: Checkpoint, max_context: int) -> None:
        self._checkpoint, config = checkpoint, checkpoint.generation_config
        self._declared = declared = {k: v for k, v in vars(config).items() if v is not None}
        if "no_timestamps_token_id" not in declared:
            raise CheckpointError(
                "The checkpoint's generation_config.json has no `no_timestamps_token_id`, as the "
                "oldest lack. Copy that file from the model that this one was fine-tuned from."
            )
        self.first_timestamp: int = declared["no_timestamps_token_id"] + 1
        self.ends = end_tokens(config)
        self.always_timed = bool(declared.get("return_timestamps"))
        tokens = declared.get("lang_to_id", {}) if declared.get("is_multilingual", True) else {}
        self._languages: dict[str, int] = {name.strip("<|>"): id for name, id in tokens.items()}
        self.languages, self._max_context = sorted(self._languages.values()), max_context
        self.early_stopping = declared.get("early_stopping", False)
        greedy = SamplingParams(temperature=0)
        self._sampling = Decoding(checkpoint, max_context).sampling(greedy, may_sample=False)
        self._most_context = checkpoint.config.max_target_positions // 2 - 1
        self._no_speech, self._logprob = map(self._threshold, ("no_speech", "logprob"))
        self.skips_silence = self._no_speech is not None

    def _threshold(self, kind: str) -> float | None:
        if not isinstance(value := self._declared.get(f"{kind}_threshold"), int | float | None):
            raise CheckpointError(
                f"The checkpoint's generation_config.json has {value!r} as `{kind}_threshold`. "
                "Make it a number, or null."
            )
        return value

    def is_silent(self, logprob: float, no_speech: float) -> bool:
        unsure = self._logprob is None or logprob < self._logprob
        return self._no_speech is not None and no_speech > self._no_speech and unsure

    def context_after(self, given: list[int], written: list[int]) -> list[int]:
        """What a window is told came before it: the `given` prompt, and what was written since if
        the config has `condition_on_prev_tokens`."""
        if not (written and self._declared.get("condition_on_prev_tokens")):
            return given
        marker = self._declared.get("prev_sot_token_id")
        markers = [marker] if marker else self._declared.get("suppress_tokens", [])[-2:-1]
        return markers + (given[1:] + written[-self._most_context :])[-self._most_context :]

    def sampling(self, params: SpeechParams, *, timestamps: bool) -> Sampling:
        latest = self._declared.get("max_initial_timestamp_index")
        stamps = Timestamps(self.first_timestamp - 1, self.ends[0], latest) if timestamps else None
        rules = replace(self._sampling.rules or Rules(), timestamps=stamps)
        beams = params.num_beams or self._declared.get("num_beams", USUAL_BEAMS)
        return replace(self._sampling, rules=rules, beams=beams)

    def for_window(self, request: Request, prompt: tuple[int, ...]) -> Request:
        """With the limit that Whisper's own `generate` sets after that prompt."""
        declared, room = self._declared, self._max_context - len(prompt)
        if room < 1:
            raise InputError(f"A window's prompt fills max_context={self._max_context}. Raise it.")
        length = declared.get("max_length", 0)
        length = length and length - max(0, len(prompt) - self._most_context)
        limit = min(declared.get("max_new_tokens") or max(1, length or _USUAL_NEW_TOKENS), room)
        rules = replace(request.sampling.rules or Rules(), last_at=limit - 1)
        sampling = replace(request.sampling, rules=rules)
        return replace(request, tokens=prompt, max_tokens=limit, sampling=sampling, memo={})

    def tokens(self, params: SpeechParams, *, timestamps: bool) -> list[int]:
        """With DETECT for a language that is to be detected."""
        declared, untimed = self._declared, self.first_timestamp - 1
        language, task = params.language or declared.get("language"), declared.get("task")
        if params.translate is not None:
            task = "translate" if params.translate else "transcribe"
        if params.translate and not (self._languages and task in declared.get("task_to_id", {})):
            raise InputError("This model cannot translate. Choose a multilingual one.")
        chosen = self._language_token(language) if language else []
        if self._languages and (language or task):
            ids = declared.get("task_to_id", {})
            tokens = (chosen or [DETECT]) + ([ids[task or "transcribe"]] if ids else [])
        else:
            forced = declared.get("forced_decoder_ids") or getattr(
                self._checkpoint.config, "forced_decoder_ids", None
            )
            tokens = [token for _, token in forced or () if token not in (None, untimed)]
            if self._languages and not (forced and forced[0][1] is not None):
                tokens.insert(0, DETECT)
        return [declared["decoder_start_token_id"], *tokens, *[untimed] * (not timestamps)]

    def language_of(self, prompt: list[int]) -> str:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        found = (code for code, token in self._languages.items() if token in prompt)
        code = next(found, "en")
        return LANGUAGES.get(code, code)

    def _language_token(self, language: str) -> list[int]:
        """Empty for English, in a model that knows nothing else."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name = language.strip().lower().strip("<|>")
        code, known = TO_LANGUAGE_CODE.get(name, name), [*self._languages] or ["en"]
        if code not in known:
            names = [name for name, code in TO_LANGUAGE_CODE.items() if code in known]
            raise InputError(
                f"The model does not know the `language` {language!r}. Give a code such as 'en', "
                f"or a name such as 'english'. {nearest(name, [*known, *names])}"
            )
        return [self._languages[code]] if self._languages else []

    def context(self, prompt: str | None) -> list[int]:
        if not prompt or not prompt.strip():
            return []
        try:
            text = require_text(prompt, "prompt")
            tokens = self._checkpoint.tokenizer.get_prompt_ids(text).tolist()
        except ValueError as error:
            raise InputError(f"`prompt` is refused: {error}") from None
        if len(tokens) > (most := self._most_context):
            raise InputError(f"`prompt` has {len(tokens)} tokens, and may have {most}. Shorten it.")
        return tokens
