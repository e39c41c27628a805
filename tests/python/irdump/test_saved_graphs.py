"""Graphs that BIDE_DUMP saved, clean and otherwise."""

import re
from pathlib import Path

import pytest

from bide.irdump import _graphs
from harness import over_cases

# One for each format that has been released. They are never made again.
KEPT = sorted(Path(__file__).with_name("saved").glob("format-*.mlir"))


def test_a_graph_has_a_version_that_a_kept_one_shares(graph):
    header = graph.read_text().splitlines()[0]
    assert header == f"// bide graph, format {len(KEPT)}" == KEPT[-1].read_text().splitlines()[0]


@pytest.mark.parametrize("kept", KEPT, ids=lambda path: path.stem)
def test_every_format_still_opens_whole(irdump, kept):
    def ops(text):
        return re.findall(r'bide\.run "(.*?)".* loc\((.*)\)', text)

    assert ops(irdump(kept)[1]) == ops(kept.read_text()) != []
    status, out, err = irdump(kept, "--stage", "llvm")
    assert (status, err) == (0, "")
    assert "define " in out


VARIANTS = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "byte_order_mark": lambda text: b"\xef\xbb\xbf" + text,
    "no_last_newline": lambda text: text.rstrip(),
}


@over_cases(VARIANTS)
def test_a_harmless_variant_reads_the_same(irdump, graph, case):
    other = graph.with_name("mon graphe été.MLIR")
    other.write_bytes(case(graph.read_bytes()))
    assert irdump(other) == irdump(graph)


def line_of(text, part):
    return text[: text.index(part)].count(b"\n") + 1


DAMAGE = {
    "newer": (b"format 2", b"format 3", "a newer Bide saved this in format 3"),
    "version": (b"format 2", b"format x", "version is damaged"),
    "syntax": (b"into(", b"into[", "expected"),
    "zero_byte": (b'"tanh_"', b'"ta\0nh_"', "zero byte"),
    "unknown_value": (b"%arg0 : <f32, 2048>", b"%arg9 : <f32, 2048>", "undeclared"),
    "lost_argument": (b"other = #bide.operand<1>, ", b"", 'do not fit "mul_.Tensor"'),
    "no_dimension": (b'"tanh_"', b'"_softmax"', 'do not fit "_softmax"'),
    "foreign_syntax": (
        b"{self = ",
        b"{x = affine_map<(d0) -> (" + b"- " * 100_000 + b"d0)>, self = ",
        "'affine_map' is not",
    ),
    "doubling_aliases": (
        b"module ",
        b"#a0 = [1] " + b"".join(b"#a%d = [#a%d, #a%d] " % (i + 1, i, i) for i in range(40)) + b"module ",
        "aliases stand for too much",
    ),
    "nesting": (b"bide.run", b"[" * 100_000, "nests deeper than 256"),
}


@over_cases(DAMAGE)
@pytest.mark.own_address_space
def test_damage_gets_its_file_line_and_cause(irdump, graph, case):
    old, new, cause = case
    text = graph.read_bytes()
    graph.write_bytes(text.replace(old, new, 1))
    status, out, err = irdump(graph, "--stage", "fused")
    assert (status, out) == (1, "")
    assert re.match(rf"irdump: {re.escape(str(graph))}:{line_of(text, old)}: .*{cause}", err)


def test_a_graph_that_is_cut_short_anywhere_is_refused(irdump, graph):
    text = graph.read_bytes()
    for length in range(0, text.rindex(b"}"), 37):
        graph.write_bytes(text[:length])
        status, out, err = irdump(graph)
        assert (status, out) == (1, "")
        assert re.match(rf"irdump: {re.escape(str(graph))}:\d+: ", err)


def test_a_file_past_the_limit_is_refused(irdump, graph):
    with graph.open("ab") as file:
        file.truncate(_graphs.MOST_BYTES + 1)
    assert irdump(graph) == (1, "", f"irdump: {graph}: larger than 256 MiB\n")
