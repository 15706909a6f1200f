"""The findings of `inspect` as a page. What calls for action comes last, where the eye is when the command ends."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from hf_multifile.cli import wording
from hf_multifile.cli.terminal import BOLD, DIM, GREEN, YELLOW, Style
from hf_multifile.cli.wording import counted, percent
from hf_multifile.errors import printable

Found = dict[str, Any]
_TITLES = {"train": "Training data", "eval": "Evaluation data"}
_LABEL, _BAR = 16, 24  # columns
_FEW_DOCUMENTS, _FEW_STRETCHES = 2, 6
_ROW_CHARS, _LEAST_CHARS = 280, 110  # of a shortened row, and of each stretch in it


def render(findings: dict[str, Found], style: Style, whole: bool) -> str:
    """Unless `whole`, the rows are shortened."""
    first = next(iter(findings.values()))
    sections: list[Iterable[str]] = [_labelled("Assumed", wording.assumed(first["assumed"]), style)]
    sections += [_labelled(_TITLES[name], wording.report(found["report"]), style) for name, found in findings.items()]
    sections += [_sources(first, style) if first["sources"] else _largest_files(first, style)]
    sections += [_histogram(each, style) for each in first["document_lengths"]]
    sections += [_rows(first, style, whole)]
    sections += [_steps(first, style)] if "run" in first else []
    sections += [_warnings(findings, style)]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _labelled(title: str, facts: wording.Facts, style: Style) -> Iterator[str]:
    yield style.paint(title, BOLD)
    for label, text in facts:
        yield from _wrapped(text, f"  {label:<{_LABEL}}", style)


def _wrapped(text: str, lead: str, style: Style) -> list[str]:
    """Between words only, so that a path can be copied."""
    wrapper = textwrap.TextWrapper(style.width, lead, " " * len(lead), break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text))


def _table(header: list[str], rows: list[list[str]], style: Style) -> list[str]:
    """Numbers to the right; the last column is text, and may have any width."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  " + "  ".join([*map(str.rjust, row[:-1], widths), printable(row[-1])]) for row in (header, *rows)]
    return [style.paint(lines[0].rstrip(), DIM), *map(str.rstrip, lines[1:])]


def _largest_files(found: Found, style: Style) -> list[str]:
    if len(files := found["largest_files"]) < 2:
        return []
    total = found["tokens_in_files"]
    rows = [
        [f"{each['tokens']:,}", percent(each["tokens"] / total), f"{each['documents']:,}", each["file"]]
        for each in files
    ]
    return [style.paint("Largest files", BOLD), *_table(["tokens", "share", "documents", "file"], rows, style)]


def _sources(found: Found, style: Style) -> list[str]:
    rows = [
        [f"{source['tokens']:,}", percent(source["share"]), f"{source['passes']:.3g}", pattern]
        for pattern, source in zip(found["sources"], found["report"]["sources"].values(), strict=True)
    ]
    return [style.paint("Sources of the mix", BOLD), *_table(["tokens", "share", "passes", "source"], rows, style)]


def _histogram(histogram: Found, style: Style) -> list[str]:
    bars, limit, name = histogram["bars"], histogram["limit"], histogram["of"]
    most, tokens = max(bar["documents"] for bar in bars), sum(bar["tokens"] for bar in bars)
    digits = len(f"{bars[-1]['to']:,}")
    rows = [
        [
            f"{bar['from']:,} to {bar['to']:>{digits},}",
            percent(bar["tokens"] / tokens),
            f"{bar['documents']:,}",
            _bar(bar["documents"] / most, style),
        ]
        for bar in bars
    ]
    lines = _table(["length", "of tokens", f"{name}s", ""], rows, style)
    longer = [bar["documents"] for bar in bars if bar["from"] > limit]
    flag = {"document": "block_size", "target": "max_target_length"}.get(name, "max_length")
    share = percent(sum(longer) / sum(bar["documents"] for bar in bars))
    rule = style.symbol("─", "-") * 4
    mark = f"  {rule} {flag} {limit:,}: {f'{share} are' if longer else 'none is'} longer {rule}"
    lines.insert(len(lines) - len(longer), style.paint(mark, YELLOW))
    return [style.paint(f"{name.capitalize()} lengths", BOLD) + ", in tokens with the special ones", *lines]


def _bar(share: float, style: Style) -> str:
    return style.symbol("█", "#") * round(_BAR * share) or (style.symbol("▏", ".") if share else "")


def _rows(found: Found, style: Style, whole: bool) -> Iterator[str]:
    kind = found["assumed"]["kind"]
    tokens = "tokens that may be masked" if kind == "masked" else "scored tokens"
    legend = f"{tokens} {_marked('marked', True, style)}"
    yield f"{style.paint('Rows', BOLD)}, with the {legend}, and where their documents start"
    for row, passages in zip(found["rows"], found["passages"], strict=True):
        places = [f"  {printable(each['file'])}, line {each['line']}" for each in row["documents"]]
        shown = len(places) if whole else min(len(places), _FEW_DOCUMENTS)
        more = [f"  and {counted(len(places) - shown, 'more document')}"] if shown < len(places) else []
        yield style.paint(f"row {row['row']}", BOLD)
        if found["assumed"]["chunking"] == "pack":
            for place, passage in zip(places[:shown], passages, strict=False):
                yield place
                yield "    " + _passage(passage, style, None if whole else _ROW_CHARS // shown)
            yield from more
            continue
        yield from places[:shown] + more
        for label, passage in zip(("source: ", "target: ") if kind == "pairs" else ("",), passages, strict=False):
            yield f"    {label}{_passage(passage, style, None if whole else _ROW_CHARS // len(passages))}"


def _passage(stretches: list[Found], style: Style, chars: int | None) -> str:
    """To get near `chars`, a stretch loses its middle, since its edges show where scoring starts and stops."""
    if chars is None:
        return "".join(_marked(_escaped(each["text"]), each["scored"], style) for each in stretches)
    gap, shown, parts = style.symbol(" … ", " ... "), stretches[:_FEW_STRETCHES], []
    half = max(chars // max(len(shown) - 1, 1), _LEAST_CHARS) // 2
    for each in shown:
        text = each["text"]
        ends = [text] if len(text) <= 2 * half + len(gap) else [text[:half], text[-half:]]
        parts.append(_marked(gap.join(map(_escaped, ends)), each["scored"], style))
    return "".join(parts) + (gap.rstrip() if len(shown) < len(stretches) else "")


def _escaped(text: str) -> str:
    """As in a Python string, so that a line end differs from a backslash and an n, and the data's ⟦ from ours."""
    return printable(text.replace("\\", "\\\\")).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")


def _marked(text: str, is_scored: bool, style: Style) -> str:
    return style.paint(f"{style.symbol('⟦', '[[')}{text}{style.symbol('⟧', ']]')}", GREEN) if is_scored else text


def _steps(found: Found, style: Style) -> Iterator[str]:
    yield from _labelled("Steps", wording.run(found["run"], found["report"], found["assumed"]["kind"]), style)
    yield style.paint(f"  optimizer steps: {found['steps']:,}", BOLD)


def _warnings(findings: dict[str, Found], style: Style) -> Iterator[str]:
    for name, found in findings.items():
        for warning in found["warnings"]:
            message = ("In evaluation, " if name == "eval" else "") + warning["message"]
            yield from (style.paint(line, YELLOW) for line in _wrapped(message, "Warning: ", style))
