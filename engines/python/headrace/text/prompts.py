"""Turns prompts into token ids that fit the model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from headrace.contracts.errors import ContextLengthError, InvalidRequestError
from headrace.contracts.runner import Runner
from headrace.contracts.tokenizer import Tokenizer
from headrace.contracts.turns import checkpoint
from headrace.text.escaping import BREAK, escaping_for, unescaped
from headrace.text.images import PromptImages
from headrace.text.infill import encode_infill
from headrace.text.lengths import clip
from headrace.text.request import Chat, Infill, Prompt, TextRequest
from headrace.text.tool_calls.syntax import OutputSyntax, output_syntax_of


def tokenize_prompt(
    prompt: Prompt, text: TextRequest, runner: Runner, limit: int, images: PromptImages
) -> tuple[tuple[int, ...], OutputSyntax | None]:
    """Tokenises a prompt of at most `limit` tokens. For a chat, also returns the syntax to expect in the output."""
    checkpoint()
    field, tokenizer, syntax = text.prompt_field, runner.tokenizer, None
    adds_special = not isinstance(prompt, Chat) if text.adds_special_tokens is None else text.adds_special_tokens
    if isinstance(chat := prompt, Chat):
        prompt = images.render(chat)
        syntax = output_syntax_of(chat, prompt, tokenizer, is_constrained=bool(text.constraint))
    elif isinstance(prompt, str) and text.has_markdown_images:
        prompt = images.expand_markdown(prompt)
    elif isinstance(prompt, Infill):
        room = min(limit, runner.capabilities.max_model_len - (text.max_tokens or text.default_max_tokens or 1))
        whole = replace(text, truncation=None)
        prompt = encode_infill(prompt, tokenizer, room, lambda own: _enough_of(own, whole, tokenizer, limit))
    assert not isinstance(prompt, Chat | Infill)
    num_kept = _num_kept_tokens(text, runner, limit)
    if isinstance(prompt, str) and prompt:
        prompt = _enough_of(tokenizer.prompt_prefix + prompt, text, tokenizer, num_kept or limit)
        prompt = encode_prompt(prompt, tokenizer, adds_special, is_chat=syntax is not None)
    if isinstance(prompt, str) or not prompt:
        raise InvalidRequestError(f"`{field}` is empty.", field)
    check_ids(prompt, runner, field)
    if text.truncation and num_kept:
        prompt = prompt[-num_kept:] if text.truncation.keeps_end else prompt[:num_kept]
    if len(prompt) > limit:
        raise ContextLengthError(f"The {len(prompt)} tokens in `{field}` exceed context limit {limit}.", field)
    return tuple(prompt), syntax


def encode_prompt(text: str, tokenizer: Tokenizer, adds_special: bool, is_chat: bool) -> list[int]:
    """A chat must be the escaped output of `render_chat`. Any other text may spell control tokens."""
    if is_chat:
        return escaping_for(tokenizer).encode(text, adds_special)
    return tokenizer.encode(text, add_special_tokens=adds_special)


def counting_encoder(tokenizer: Tokenizer) -> Callable[[str], list[int]]:
    """An encoder for `clip`. Text that is not escaped is encoded as usual."""
    return lambda window: encode_prompt(window, tokenizer, adds_special=False, is_chat=BREAK in window)


def check_ids(token_ids: Collection[int], runner: Runner, field: str) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < runner.vocab_size:
            message = f"`{field}` has the token id {token_id}; this model's ids are 0 to {runner.vocab_size - 1}."
            raise InvalidRequestError(message, field)


def spans(text: str, token_ids: Sequence[int], tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """Each token's byte offsets in the text, widened to whole characters. A token that is not found gets (0, 0)."""
    data, place, previous = text.encode(), 0, None
    for token_id in token_ids:
        raw, previous = tokenizer.token_bytes(token_id, previous), token_id
        raw = raw if data.startswith(raw, place) else raw.lstrip(b" ")
        slack = 0 if token_id in tokenizer.special_token_ids else tokenizer.max_token_chars  # The normaliser's edits.
        if (start := data.find(raw, place, place + len(raw) + slack)) < 0:
            yield 0, 0
            continue
        stop = place = start + len(raw)
        while start < len(data) and data[start] >> 6 == 2:
            start -= 1
        while stop < len(data) and data[stop] >> 6 == 2:
            stop += 1
        yield start, stop


def _num_kept_tokens(text: TextRequest, runner: Runner, limit: int) -> int | None:
    """None unless the request asks for truncation."""
    if not (cut := text.truncation):
        return None
    context = runner.capabilities.max_model_len
    num_reserved = 0 if runner.capabilities.decoder_prompt else 1 if text.max_tokens is None else text.max_tokens
    count = cut.num_tokens or max(1, min(limit, context - num_reserved))
    if count > limit:
        raise InvalidRequestError(f"`{cut.field}` is {count}, but a prompt may have at most {limit} tokens.", cut.field)
    return count


def _enough_of(prompt: str, text: TextRequest, tokenizer: Tokenizer, num_tokens: int) -> str:
    """The part of the prompt to tokenise. A prompt that is clearly too long is refused, unless it may be truncated."""
    field, most = text.prompt_field, num_tokens * tokenizer.max_token_chars
    if cut := text.truncation:
        prompt = prompt[-2 * most :] if cut.keeps_end else prompt[: 2 * most]
        return clip(prompt, num_tokens, counting_encoder(tokenizer), cut.keeps_end)
    num_characters = len(unescaped(prompt))
    if num_characters > most or len(clip(prompt, num_tokens, counting_encoder(tokenizer))) < len(prompt):
        message = f"The {num_characters} characters in `{field}` exceed context limit {num_tokens}."
        raise ContextLengthError(message, field)
    return prompt
