"""Graphs as one page that needs no other file."""

import json
import linecache
import os
from pathlib import Path

from bide.irdump._graphs import Plan


def _source_line(file: str, line: int) -> str:
    # A saved graph can name any file, and the page gets passed on.
    return linecache.getline(file, line).strip() if file.endswith(".py") and os.path.isfile(file) else ""


def page(title: str, target: str, plans: dict[int, Plan]) -> str:
    graphs = []
    for number, plan in plans.items():
        places = sorted({(op["file"], op["line"]) for op in plan["ops"] if op["file"]})
        sources = [{"file": file, "line": line, "text": _source_line(file, line)} for file, line in places]
        graphs.append({"number": number, "sources": sources, **plan})
    # With no "<" in it, the data cannot end its element. The script inserts it only as text.
    data = json.dumps({"title": title, "target": target, "graphs": graphs}).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text(encoding="ascii").replace("{{data}}", data)
