"""Lists the simple commands of a shell script: those of every branch, function and substitution, unexpanded."""

import re
from dataclasses import dataclass

UNKNOWN = "?"
"""Stands for text that only running the script would give."""

_BLANK = re.compile(r"(?:[ \t\r]|\\\r?\n|#.*)*")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&|[;&|()\n]")
_DEFINITION = re.compile(r"(?:function[ \t]+([\w.:-]+)(?:[ \t]*\([ \t]*\))?|([\w.:-]+)[ \t]*\([ \t]*\))")
_HERE_DOCUMENT = re.compile(r"<<-?(?!<)[ \t]*\\?['\"]?([\w.-]+)['\"]?")
_REDIRECTION = re.compile(r"(?:\d*|&)(<<<|>>|[<>][&|]?)(?!\()[ \t]*")
_TEST = re.compile(r"\[\[\s.*?\s\]\]|\(\(.*?\)\)", re.DOTALL)
_ARITHMETIC = re.compile(r"\$\(\((?:[^()]|\([^()]*\))*\)\)")
_PLAIN = re.compile(r"""(?:[^\s;&|()<>'"`$\\]|\\[^\r\n]|\$(?![({]))+|'[^']*'|\$\{[^}]*\}""")
_QUOTED = re.compile(r"""(?:[^"`$\\]|\\.|\$(?!\())+""", re.DOTALL)
_BACKTICKS = re.compile(r"`([^`]*)`")
_ENDS_OF_AN_ARM = (";;", ";;&", ";&")
_OPEN_A_BRANCH = ("if", "while", "until", "for", "select", "case")
_CLOSE_A_BRANCH = ("fi", "done", "esac")
_COME_BEFORE_A_COMMAND = ("if", "then", "elif", "else", "while", "until", "do", "!", "{", "}", *_CLOSE_A_BRANCH)


class Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Simple:
    words: tuple[str, ...]
    is_fed: bool
    """Its standard input is a pipe, a file or a here-document."""
    is_on_a_branch: bool
    """It is inside an `if`, a `case` or a loop."""


class Script:
    """Raises `Unreadable` for text that is not a shell's."""

    def __init__(self, text: str) -> None:
        self.commands: list[Simple] = []
        self.functions: set[str] = set()
        self._text = text
        self._at = 0
        self._here_documents: list[str] = []
        self._branches = 0
        self._read_commands(until_a_bracket=False)

    def _read_commands(self, until_a_bracket: bool) -> None:
        is_piped = False
        while self._take(_BLANK) and self._at < len(self._text):
            operator = self._read_command(is_piped)
            if operator == "(":
                self._read_commands(until_a_bracket=True)
            elif operator == ")" and until_a_bracket:
                return
            elif operator in _ENDS_OF_AN_ARM:
                self._skip_patterns()
            is_piped = operator in ("|", "|&") or (is_piped and operator == "\n" and self._follows_a_pipe())
        if until_a_bracket:
            raise Unreadable

    def _follows_a_pipe(self) -> bool:
        return self._text[: self._at].rstrip().endswith("|")

    def _read_command(self, is_fed: bool) -> str:
        """Gives the operator that ends it."""
        words: list[str] = []
        operator = ""
        while not operator and self._take(_BLANK) and self._at < len(self._text):
            if not words and (definition := self._take(_DEFINITION)):
                self.functions.add(definition[1] or definition[2])
            elif opening := self._take(_HERE_DOCUMENT):
                self._here_documents.append(opening[1])
                is_fed = True
            elif redirection := self._take(_REDIRECTION):
                is_fed |= redirection[1].startswith("<")
                self._word()
            elif self._take(_TEST):
                words.append("test")
            elif not (operator := self._operator()):
                self._add_word(words)
        if words and words[0] not in ("for", "select"):
            self.commands.append(Simple(tuple(words), is_fed, self._branches > 0))
        return operator

    def _add_word(self, words: list[str]) -> None:
        word = self._word()
        if not words:
            self._branches += (word in _OPEN_A_BRANCH) - (word in _CLOSE_A_BRANCH)
        if word == "in" and words[:1] == ["case"]:
            words.clear()
            self._skip_patterns()
        elif words or word not in _COME_BEFORE_A_COMMAND:
            words.append(word)

    def _skip_patterns(self) -> None:
        """Those of the next arm of a `case`, if it has one."""
        while self._take(_BLANK) and not self._text.startswith("esac", self._at):
            operator = self._operator()
            if operator == ")":
                return
            if not operator:
                self._word()

    def _operator(self) -> str:
        found = self._take(_OPERATOR)
        if found and found[0] == "\n":
            self._skip_here_documents()
        return found[0] if found else ""

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _skip(self, *texts: str) -> bool:
        found = next((text for text in texts if self._text.startswith(text, self._at)), "")
        self._at += len(found)
        return bool(found)

    def _skip_here_documents(self) -> None:
        for end in self._here_documents:
            found = re.compile(rf"^\t*{re.escape(end)}\r?$", re.MULTILINE).search(self._text, self._at)
            self._at = found.end() if found else len(self._text)
        self._here_documents.clear()

    def _word(self) -> str:
        parts: list[str] = []
        while True:
            if plain := self._take(_PLAIN):
                parts.append(plain[0])
            elif self._skip('"'):
                parts.append(f'"{self._rest_of_quotation()}"')
            elif self._read_substitution("$(", "<(", ">("):
                parts.append(UNKNOWN)
            elif parts and parts[-1].endswith("=") and self._skip("("):
                parts.append(f"({' '.join(self._rest_of_array())})")
            elif not self._skip("\\\n"):
                break
        if not parts:
            raise Unreadable
        return "".join(parts)

    def _rest_of_quotation(self) -> str:
        parts = []
        while not self._skip('"'):
            if text := self._take(_QUOTED):
                parts.append(text[0].replace("\\\n", ""))
            elif self._read_substitution("$("):
                parts.append(UNKNOWN)
            else:
                raise Unreadable
        return "".join(parts)

    def _read_substitution(self, *openings: str) -> bool:
        if self._take(_ARITHMETIC):
            return True
        if self._skip(*openings):
            self._read_commands(until_a_bracket=True)
            return True
        if quoted := self._take(_BACKTICKS):
            self.commands += Script(quoted[1]).commands
        return quoted is not None

    def _rest_of_array(self) -> list[str]:
        words = []
        while self._take(_BLANK) and not self._skip(")"):
            if not self._skip("\n"):
                words.append(self._word())
        return words
