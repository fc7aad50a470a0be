"""The terminal of a chat: a prompt, a reply that streams, and remarks that break neither."""

import readline
import sys
import termios
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click
import trio

from turnkeeper.cli.terminal import plain, remark

if TYPE_CHECKING:
    from turnkeeper.cli.markdown import MarkdownStream

PROMPT = "> "
_ERASE_LINE = "\r\x1b[K"
_END_PASTE_MODE = "\x1b[?2004l"


class Screen:
    def __init__(self) -> None:
        self._reply: MarkdownStream | None = None
        """The reply that is being written. The cursor is at the end of its last line."""
        self._prompting = False
        self._held: list[str] = []

    def write(self, piece: str) -> None:
        """Add to the reply, which is Markdown."""
        from turnkeeper.cli.markdown import MarkdownStream

        if piece := plain(piece):
            self._reply = self._reply or MarkdownStream()
            click.echo(self._reply.add(piece), nl=False)

    def end_line(self) -> None:
        if self._reply:
            click.echo()
            self._reply = None

    def remark(self, text: str) -> None:
        if not self._prompting:
            self.end_line()
            remark(text)
        elif readline.get_line_buffer():  # Only readline could draw that line again.
            self._held.append(text)
        else:
            click.echo(_ERASE_LINE, nl=False)
            remark(text)
            click.echo(PROMPT, nl=False)

    def start_editing(self, history: Iterable[str], completions: Iterable[str]) -> None:
        """No file keeps the history: it would outlive an erased session."""
        words = sorted(completions)

        def complete(start: str, number: int) -> str | None:
            matches = [word for word in words if start and word.startswith(start)]
            return matches[number] if number < len(matches) else None

        for line in history:
            readline.add_history(plain(line))
        readline.set_completer(complete)
        readline.set_completer_delims("")
        if "libedit" in (readline.__doc__ or ""):
            readline.parse_and_bind("bind ^I rl_complete")
        else:
            readline.parse_and_bind("tab: complete")
            readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one message.

    async def read(self) -> str | None:
        """A line, or `None` for Ctrl-D. After a cancelled read, the process can only exit."""
        modes = termios.tcgetattr(sys.stdin)
        self._prompting = True
        try:
            return await trio.to_thread.run_sync(input, PROMPT, abandon_on_cancel=True)
        except EOFError:
            click.echo()
            return None
        except BaseException:
            # The thread stays in readline, which so never puts the terminal back.
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, modes)
            click.echo(_END_PASTE_MODE)
            raise
        finally:
            self._prompting = False
            while self._held:
                remark(self._held.pop(0))
