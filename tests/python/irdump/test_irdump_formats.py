"""JSON, dot and HTML, read by the programs that they are for."""

import html
import json
import re
import shutil
import subprocess

import pytest
import torch

import bide
from harness import ROOT, dump_graph

pytestmark = pytest.mark.other_programs

NAME = '</script><b>&lt;"\\N été'
SOURCE = """
def step(x, w):
    h = (x @ w).relu()  # </script><img src=x onerror="document.title='run'">
    return h.view(128, 64).softmax(1), h.sum(1)
"""
TARGET = "sm_90" if bide._C.supports_cuda() else "cpu"


@pytest.fixture
def hostile(tmp_path, monkeypatch):
    """A graph whose file name and source text would mean something in each format."""
    file = tmp_path / f"{NAME}.py"
    file.parent.mkdir()
    file.write_text(SOURCE)
    names = {}
    exec(compile(SOURCE, str(file), "exec"), names)
    return dump_graph(tmp_path, names["step"], torch.ones(64, 32), torch.ones(32, 128))


def in_browser(tmp_path, page, script):
    """What a script returns, after the page has loaded."""
    if not shutil.which("chromium") and (ROOT / ".toolchain").exists():
        pytest.skip("conda-forge has no chromium")
    file = tmp_path / "page.html"
    file.write_text(f"{page}<script>document.body.textContent = JSON.stringify((() => {{ {script} }})())</script>")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}", *offline]
    done = subprocess.run([*command, "--dump-dom", file.as_uri()], capture_output=True, text=True, timeout=120)
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", done.stdout, re.DOTALL)[1]))


def test_json_has_work_refusals_and_memory(irdump, hostile):
    (graph,) = json.loads(irdump(hostile, "--format", "json")[1])
    assert graph["text"] == hostile.read_text()
    assert [(op["op"], op["line"]) for op in graph["ops"][:2]] == [("mm", 3), ("relu", 3)]
    assert graph["ops"][0]["file"].endswith(f"{NAME}.py")
    matmul, *kernels = graph["steps"]
    assert (matmul["flops"], matmul["bytes"]) == (2 * 64 * 32 * 128, 4 * (64 * 32 + 32 * 128 + 64 * 128))
    (total,) = [step for step in kernels if "sum" in step["name"]]
    assert (total["bytes"], total["inputs"]) == (4 * (64 * 128 + 64), [0])
    assert all("define " in graph["kernels"][step["name"]]["code"] for step in kernels)
    assert "not fused: they reduce over different rows" in [refusal["reason"] for refusal in graph["refusals"]]
    kept = [allocation["bytes"] for allocation in graph["allocations"] if allocation["last_step"] is None]
    assert sorted(kept) == [4 * 64, 4 * 64 * 128]


@pytest.mark.parametrize(("stage", "label"), [("trace", f"{NAME}.py:3"), ("fused", "bide_rows_relu_sum_")])
def test_graphviz_draws_names_as_they_are(irdump, hostile, stage, label):
    source = irdump(hostile, "--format", "dot", "--stage", stage)[1]
    drawing = subprocess.run(["dot", "-Tsvg"], input=source, capture_output=True, text=True, check=True).stdout
    assert label in html.unescape(drawing)
    assert 'class="edge"' in drawing


def test_the_page_links_lines_ops_kernels_and_code(irdump, hostile, tmp_path):
    page = irdump(hostile, "--format", "html", "--target", TARGET)[1]
    assert not re.search(r"<(link|img|iframe)|<script src", page)
    script = """
        const marked = (list) => [...document.querySelectorAll(`#${list} .chosen, #${list} .linked`)]
            .map((row) => row.children[1].textContent);
        const click = (list, text) => {
            [...document.querySelectorAll(`#${list} button`)].find((row) => row.textContent.includes(text)).click();
            return [marked("sources"), marked("ops"), marked("steps"), byId("details").textContent];
        };
        return [click("ops", "mm"), click("steps", "joined_relu"), document.querySelectorAll("img, b").length];
    """
    from_op, from_step, injected = in_browser(tmp_path, page, script)
    lines = [line.strip() for line in SOURCE.splitlines()[2:]]
    assert from_op[:3] == [lines[:1], ["mm"], ["mm"]]
    assert from_step[:2] == [lines, ["relu", "_softmax", "sum.dim_IntList"]]
    assert all(text in from_step[3] for text in (NAME, "bide.row_reduce", ".entry" if TARGET != "cpu" else "define"))
    assert injected == 0


def test_the_page_opens_on_the_steady_graph_with_nothing_cut_off(irdump, script, tmp_path):
    path = script("for size in (64, 4096):", "    print((x.repeat(size) * 2).sin().sum())", "print(x + 1)")
    look = """
        const isCut = (span) => span.scrollWidth > span.clientWidth;
        return [byId("details").textContent, [...document.querySelectorAll("button span")].filter(isCut).length];
    """
    overview, cut = in_browser(tmp_path, irdump(path, "--format", "html")[1], look)
    assert re.search(r"Graph 1, .*What ended it: a tensor was printed.*Costliest steps.*% ?bide_", overview)
    assert cut == 0


def test_the_page_takes_ten_thousand_ops(irdump, tmp_path):
    def chain(x, w):
        for _ in range(2000):
            x = (x @ w).sin().mul(2).add(1).tanh()
        return x

    # A graph that tracks gradients, and does not come round to its first op, is not cut.
    graph = dump_graph(tmp_path, lambda x, w: chain(x.cos(), w), torch.ones(8, 8), torch.ones(8, 8).requires_grad_())
    script = """
        const rows = document.querySelectorAll("#ops button");
        rows[rows.length - 1].click();
        return [rows.length, byId("details").textContent.includes("math.tanh")];
    """
    assert in_browser(tmp_path, irdump(graph, "--format", "html")[1], script) == [10001, True]
