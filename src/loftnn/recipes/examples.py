"""Turning texts, pairs and chats into tokens, each with the tokens that its loss is on."""

import json
import os
import re
import unicodedata
from typing import Any, NamedTuple

from jinja2 import TemplateError

from loftnn.errors import InputError
from loftnn.recipes.tables import Row, is_empty

IGNORED = -100
_ROLES = ("system", "user", "assistant", "tool", "developer")
COLUMNS = (("messages",), ("prompt", "completion"), ("text",))  # the first that a table has counts


class Example(NamedTuple):
    """The model's input, and for a language model the token that each place is to predict.

    For an encoder-decoder model, those are the places of the decoder.
    """

    tokens: list[int]
    targets: list[int]


def text_in(row: Row, column: str) -> str:
    value = row.values.get(column)
    if is_empty(value) or not isinstance(value, (str, int, float)):
        found = "is empty" if is_empty(value) else f"is a {type(value).__name__}, and no text"
        raise InputError(f"{row.where}: {column!r} {found}. Fill it in, or delete that row.")
    text = unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n")
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


class Tokenizing:
    """Makes examples of at most `length` tokens, and counts those that it had to cut."""

    def __init__(self, tokenizer: Any, length: int, has_encoder: bool) -> None:
        self._tokenizer, self._length, self._has_encoder = tokenizer, length, has_encoder
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.truncated = 0

    def of_row(self, row: Row, columns: tuple[str, ...]) -> Example:
        if self._has_encoder:
            if columns != COLUMNS[1]:
                raise InputError(
                    f"{row.where}: an encoder-decoder needs the columns prompt and completion."
                )
            return Example(*(self.of_input(text_in(row, column)) for column in columns))
        if columns == COLUMNS[0] or isinstance(row.values.get("prompt"), list):
            return self._of_chat(row, columns)
        if columns == COLUMNS[2]:
            tokens = self._encode(text_in(row, "text").strip(), True) + self._end
            return self._shifted(tokens, tokens)
        prompt = self._encode(text_in(row, "prompt"), True)
        answer = self._encode(text_in(row, "completion"), False) + self._end
        return self._shifted(prompt + answer, [IGNORED] * len(prompt) + answer)

    def of_input(self, text: str) -> list[int]:
        """The tokens for an encoder or a classifier, which keep their special ones when cut."""
        tokens: list[int] = self._tokenizer(text, verbose=False)["input_ids"]
        if len(tokens) > self._length:
            self.truncated += 1
            tokens = self._tokenizer(text, truncation=True, max_length=self._length)["input_ids"]
        return tokens

    def of_long_text(self, text: str) -> list[Example]:
        """Pieces that follow each other, so that every token is predicted once."""
        tokens, step = self._encode(text, True) + self._end, self._length - 1
        pieces = (tokens[start : start + step + 1] for start in range(0, len(tokens) - 1, step))
        return [self._shifted(piece, piece) for piece in pieces]

    def _encode(self, text: str, is_start: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=is_start, verbose=False)
        return tokens[:-1] if is_start and tokens[-1:] == self._end else tokens

    def _shifted(self, tokens: list[int], labels: list[int]) -> Example:
        self.truncated += len(tokens) > self._length
        return Example(tokens[: self._length][:-1], labels[1 : self._length])

    def _of_chat(self, row: Row, columns: tuple[str, ...]) -> Example:
        """The loss is on what the assistant says, and on the token that ends its turn."""
        messages, tokenizer = _messages_in(row, columns), self._tokenizer
        if not tokenizer.chat_template:
            raise InputError(
                f"{row.where}: this model has no chat template. Use one that was tuned for chat, "
                "or the columns prompt and completion."
            )

        def rendered(count: int, asks: bool) -> str:
            try:
                options = {"tokenize": False, "add_generation_prompt": asks}
                return str(tokenizer.apply_chat_template(messages[:count], **options))
            except TemplateError as error:
                raise InputError(
                    f"{row.where}: the chat template refuses it ({error}). Mend or delete it."
                ) from None

        whole, spans = rendered(len(messages), False), []
        given = len(_messages_in(row, columns[:-1]))  # a prompt's own answers are not learnt
        for place, message in enumerate(messages):
            if message["role"] == "assistant" and place >= max(given, 1):
                asked = len(os.path.commonprefix([whole, rendered(place, True)]))  # noqa: RUF071
                # A template may drop thoughts, or put them into a form of its own.
                parts = [part.strip() for part in re.split("</?think>", message["content"])]
                start = end = whole.find(parts[-1], asked)
                if start < 0:
                    raise InputError(
                        f"{row.where}: the chat template changes message {place + 1}, "
                        "so its tokens cannot be found. Use the columns prompt and completion."
                    )
                thought = whole.find("<think>", asked, start) if parts[1:] else -1
                spans.append((start if thought < 0 else thought, end + len(parts[-1])))
        if not spans:
            raise InputError(
                f"{row.where}: no message with the role 'assistant' follows another, so there is "
                "nothing to learn. Add the answer, or delete that row."
            )
        encoded = tokenizer(
            whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens, labels, in_turn = encoded["input_ids"], [], False
        for token, (first, end) in zip(tokens, encoded["offset_mapping"], strict=True):
            is_answer = any(first < stop and end > start for start, stop in spans)
            labels.append(token if is_answer or in_turn else IGNORED)
            in_turn = is_answer or (in_turn and not whole[first:end].strip())
        return self._shifted(tokens, labels)


def _messages_in(row: Row, columns: tuple[str, ...]) -> list[dict[str, str]]:
    messages = []
    for column in columns:
        found = row.values.get(column)
        try:
            found = json.loads(found) if isinstance(found, str) else found  # as a CSV holds them
        except (ValueError, RecursionError):
            found = None
        if not (isinstance(found, list) and all(isinstance(item, dict) for item in found)):
            raise InputError(
                f"{row.where}: {column!r} is no list of messages. Write it as "
                '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}].'
            )
        for item in found:
            own = Row(row.where, {str(key).strip().lower(): value for key, value in item.items()})
            role = text_in(own, "role").strip().lower()
            if role not in _ROLES:
                raise InputError(
                    f"{row.where}: a message has the role {role!r}. Use {', '.join(_ROLES)}."
                )
            is_blank = own.values.get("content") == "" and role != "assistant"
            messages.append({"role": role, "content": "" if is_blank else text_in(own, "content")})
    return messages
