"""Text on its way to a terminal. Whatever a user, a model or a file wrote goes through here."""

import json
import re

import click

# Controls other than tab and line feed, and lone surrogates, which cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    """`text` with each character that a terminal would obey spelled out, as in `\\x1b`.

    It works character by character, so a sequence that is split across deltas is disarmed too.
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    return plain(" ".join(text.split()))


def say(text: str = "") -> None:
    """Print a command's result."""
    click.echo(plain(text))


def remark(text: str) -> None:
    """Print something for the person, which a script does not want in the result."""
    click.secho(plain(text), err=True, dim=True)


def print_json(value: object, indent: int | None = 2) -> None:
    """A parser gets the text back exactly, and a terminal gets no control."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    click.echo(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text))
