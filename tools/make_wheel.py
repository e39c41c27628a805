"""Packs the built package into a self-contained wheel in dist/. It is also the build backend that pip calls."""

import base64
import hashlib
import re
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "python" / "bide"
BINARIES = ("_C.abi3.so", "lib/libbide_compiler.so", "lib/libbide_torch.so")
TAG = "cp310-abi3-" + sysconfig.get_platform().replace("-", "_")
# Higher levels are much slower and save little.
COMPRESSION_LEVEL = 3


def run(*command: str | Path) -> str:
    try:
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    except FileNotFoundError:
        sys.exit(f"make_wheel: {command[0]} is missing: run tools/setup.sh")


def abseil_libraries(binary: Path) -> dict[str, Path]:
    """The abseil libraries that `binary` loads, directly or not, by soname."""
    return {name: Path(path) for name, path in re.findall(r"(libabsl\S+) => (/\S+)", run("ldd", binary))}


def relocatable(binary: Path, rpath: str) -> bytes:
    """A stripped copy that looks for libraries in `rpath` alone."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / binary.name
        run("strip", "--strip-unneeded", "-o", copy, binary)
        if run("patchelf", "--print-rpath", copy).strip() != rpath:
            run("patchelf", "--set-rpath", rpath, copy)
        return copy.read_bytes()


def package_files() -> dict[str, bytes]:
    binaries = {name: PACKAGE / name for name in BINARIES}
    for binary in list(binaries.values()):
        if not binary.exists():
            sys.exit(f"make_wheel: {binary.relative_to(ROOT)} is not built: run make")
        binaries |= {f"lib/{name}": path for name, path in abseil_libraries(binary).items()}
    files = {
        name: relocatable(path, "$ORIGIN" if name.startswith("lib/") else "$ORIGIN/lib")
        for name, path in binaries.items()
    }
    for pattern in ("*.py", "*.pyi", "py.typed"):
        files |= {str(path.relative_to(PACKAGE)): path.read_bytes() for path in PACKAGE.rglob(pattern)}
    return {f"bide/{name}": data for name, data in sorted(files.items())}


def digest(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def write_wheel(folder: Path, files: dict[str, bytes]) -> str:
    """Adds the metadata of pyproject.toml to `files`, and returns the wheel's name."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    stem = f"{project['name']}-{project['version']}"
    metadata = {
        "METADATA": [
            "Metadata-Version: 2.1",
            f"Name: {project['name']}",
            f"Version: {project['version']}",
            f"Summary: {project['description']}",
            f"Requires-Python: {project['requires-python']}",
            *(f"Requires-Dist: {requirement}" for requirement in project["dependencies"]),
        ],
        "WHEEL": ["Wheel-Version: 1.0", "Generator: make_wheel", "Root-Is-Purelib: false", f"Tag: {TAG}"],
        "entry_points.txt": [
            line
            for group, entries in ({"console_scripts": project["scripts"]} | project["entry-points"]).items()
            for line in (f"[{group}]", *(f"{name} = {to}" for name, to in entries.items()))
        ],
    }
    files = files | {f"{stem}.dist-info/{name}": "\n".join([*lines, ""]).encode() for name, lines in metadata.items()}
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{name},{digest(data)},{len(data)}\n" for name, data in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()

    path = folder / f"{stem}-{TAG}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED, COMPRESSION_LEVEL)
    return path.name


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    return write_wheel(Path(wheel_directory), package_files())


def build_editable(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    return write_wheel(Path(wheel_directory), {"bide.pth": f"{PACKAGE.parent}\n".encode()})


def main() -> None:
    files = package_files()
    dist = ROOT / "dist"
    # Only one wheel is ever there, so that dist/*.whl names it.
    for older in dist.glob("*.whl"):
        older.unlink()
    dist.mkdir(exist_ok=True)
    path = dist / write_wheel(dist, files)
    print(f"{path.relative_to(ROOT)}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
