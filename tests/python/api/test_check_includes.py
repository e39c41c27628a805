"""The check of layers and cycles that `make lint` runs."""

from check_includes import find_faults


def faults_of(folder, includes):
    for path, names in includes.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("".join(f'#include "{name}"\n' for name in names))
    return find_faults(folder)


def test_includes_that_point_down_pass(tmp_path):
    files = {
        "tracer/record/a.cpp": ["tracer/record/a.h", "tracer/ops/b.h"],
        "tracer/record/a.h": [],
        "tracer/ops/b.h": [],
    }
    assert faults_of(tmp_path, files) == []


def test_an_include_of_a_higher_folder_fails(tmp_path):
    faults = faults_of(tmp_path, {"tracer/ops/b.h": ["tracer/record/a.h"], "tracer/record/a.h": []})
    assert faults == ["tracer/ops/b.h includes tracer/record/a.h, which is in a higher layer"]


def test_a_cycle_through_sources_fails(tmp_path):
    (fault,) = faults_of(tmp_path, {"ir/a.cpp": ["ir/b.h"], "ir/b.cpp": ["ir/a.h"], "ir/a.h": [], "ir/b.h": []})
    assert fault == "includes form a cycle: ir/a -> ir/b -> ir/a"


def test_a_file_outside_the_layers_fails(tmp_path):
    assert faults_of(tmp_path, {"tracer/new/a.h": []}) == ["tracer/new/a.h is in none of the layers"]


def test_a_relative_include_cannot_slip_by(tmp_path):
    (fault,) = faults_of(tmp_path, {"tracer/ops/b.h": ["../record/a.h"], "tracer/record/a.h": []})
    assert "does not start at the root" in fault
