"""What the generation config says of each window: the tokens that begin its text, and when it is
taken for silence."""

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ...engine.request import DETECT
from ...errors import CheckpointError, InputError
from ...model_info.checkpoint import Checkpoint
from ...model_info.speech import USUAL_BEAMS, end_tokens, planned_beams
from ...params import SpeechParams
from ...preprocess.tokenizer import require_text
from ...validation import nearest


class Prompts:
    def __init__(self, checkpoint: Checkpoint) -> None:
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

    def beams(self, params: SpeechParams) -> int:
        if (params.num_beams or 0) > (most := planned_beams(self._checkpoint)):
            raise InputError(f"`num_beams` may be at most {most}, for which memory was planned.")
        return params.num_beams or self._declared.get("num_beams", USUAL_BEAMS)

    def tokens(self, params: SpeechParams, *, timestamps: bool) -> list[int]:
        """With DETECT for a language that is to be detected."""
        declared, untimed = self._declared, self.first_timestamp - 1
        language, task = params.language or declared.get("language"), declared.get("task")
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
        found = (code for code, token in self._languages.items() if token in prompt)
        code = next(found, "en")
        return LANGUAGES.get(code, code)

    def _language_token(self, language: str) -> list[int]:
        """Empty for English, in a model that knows nothing else."""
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
