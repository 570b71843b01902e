"""Matches a shell line against the patterns of permission rules, command by command.

A line can be allowed only if it is made of plain commands, and so means just what it says.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from snaffle.services.tools import Match

MAX_LINE = 200_000
"""Characters. More than the system would run."""

_BASH = Language(tree_sitter_bash.language())
_LITERAL = {"command_name", "word", "number", "raw_string", "string", "string_content", '"', "concatenation"}
_JOINERS = {"program", "list", "pipeline", "redirected_statement", "comment", "&&", "||", "|", "|&", ";"}
_HARMLESS_REDIRECT = re.compile(r"[12]?>&[12]|([12&]?>>?|<) ?/dev/null")
# The parser and bash disagree on where some of these end a word.
_TRICKY = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ufeff]|\\\s|[^\S \t\n]")
_WILDCARD = re.compile(r"[*?\[]")

Words = list[str | None]
"""None stands for a word that is only known when the command runs."""


def match(line: str, patterns: Sequence[str]) -> Match:
    """Say whether the patterns cover all of a line's commands, some, none, or whether that is unsure."""
    if "*" in patterns or line.strip() in patterns:
        return "all"
    if len(line) > MAX_LINE:
        return "unsure"
    rules = [words for words in map(_split, patterns) if words]
    root = Parser(_BASH).parse(line.encode()).root_node
    commands = [_words(node) for node in _walk(root) if node.type == "command"]
    if commands and all(any(_fits(words, rule) for rule in rules) for words in commands):
        return "all" if _is_plain(line, root) else "some"
    # Other agents write `git push:*` for `git push *`. As a rule to deny or ask, it must not match nothing.
    rules += [[*rule[:-1], rule[-1][:-2], "*"] for rule in rules if rule[-1].endswith(":*")]
    texts = [" ".join(line.split()), *(" ".join(word or "" for word in words) for words in commands)]
    if any(_resembles(text, rule) for text in texts for rule in rules):
        return "some"
    mentioned = [word.rpartition("/")[2] for word in re.findall(r"[^\s;&|(){},`=]+", _unquoted(line))]
    if root.has_error or any(_in_order(mentioned, rule) for rule in rules):
        return "unsure"  # As in `env git push`, `git -C .. push` or `sh -c 'git push'`.
    return "unsure" if any(_could_fit(words, rule) for words in commands for rule in rules) else "none"


def _is_plain(line: str, root: Node) -> bool:
    if root.has_error or _TRICKY.search(line):
        return False
    source, end, pending = line.encode(), 0, [root]
    while pending:
        node = pending.pop()
        if node.type == "file_redirect":
            if not _HARMLESS_REDIRECT.fullmatch(_text(node)):
                return False
        elif node.type not in _LITERAL and node.type not in _JOINERS and node.type != "command":
            return False
        elif node.type == "command" and _words(node) != _split(_text(node)):
            return False  # A second opinion, from another lexer.
        elif node.type == "word" and re.search(r"[\s\\]", _text(node)):
            return False  # The parser takes a line that starts with a backslash for one more word.
        elif node.type == "comment" and source[: node.start_byte][-1:].strip():
            return False
        elif node.children and node.type != "string":
            pending += reversed(node.children)
            continue
        if source[end : node.start_byte].strip():  # The parser has skipped something.
            return False
        end = node.end_byte
    gaps = (source[a.end_byte : b.start_byte] for node in _walk(root) for a, b in _neighbours(node))
    return not source[end:].strip() and not any(b"\n" in gap for gap in gaps)


def _neighbours(node: Node) -> Iterator[tuple[Node, Node]]:
    """Return the parts that must be on one line. Bash would take a second line for another command."""
    parts = node.children if node.type in ("command", "redirected_statement") else []
    return pairwise(parts)


def _words(command: Node) -> Words:
    return [_word(part) for part in command.children if not part.type.endswith(("_redirect", "_assignment"))]


def _word(node: Node) -> str | None:
    for part in _walk(node):
        if part.type not in _LITERAL:
            return None
        special = {"word": r"[$`{}]", "string_content": r"[$`]"}.get(part.type)
        if special and re.search(special, _text(part)):
            return None
    words = _split(_text(node))
    return words[0] if len(words) == 1 else None


def _fits(words: Words, rule: Sequence[str]) -> bool:
    """A lone `*` stands for any number of words. Within a word, it stays in that word and its folder."""
    taken = {0}  # How many words the rule so far can account for.
    for wanted in rule:
        if wanted == "*" and taken:
            taken = set(range(min(taken), len(words) + 1))
        else:
            taken = {count + 1 for count in taken if count < len(words) and _is(words[count], wanted)}
    return len(words) in taken


def _is(word: str | None, wanted: str) -> bool:
    return word == wanted or (word is not None and ".." not in word.split("/") and fnmatchcase(word, wanted))


def _resembles(text: str, rule: Sequence[str]) -> bool:
    """Looser than `_fits`, and enough to deny."""
    forms = [rule, rule[:-1]] if rule[-1] == "*" else [rule]
    return any(fnmatchcase(text, " ".join(form)) for form in forms)


def _could_fit(words: Words, rule: Sequence[str]) -> bool:
    for word, wanted in zip(words, rule, strict=False):
        if word is None or (_WILDCARD.search(word) and word != "["):
            return True
        if not fnmatchcase(word, wanted):
            return False
    return False


def _in_order(mentioned: Sequence[str], rule: Sequence[str]) -> bool:
    remaining = iter(mentioned)
    wanted = [word.rpartition("/")[2] for word in rule if word.strip("*;&|")]
    return all(any(fnmatchcase(word, each) for word in remaining) for each in wanted)


def _unquoted(line: str) -> str:
    return re.sub(r"\\\n|[\\'\"]", "", line)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return []


def _walk(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += node.children


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
