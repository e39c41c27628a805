# Every target but `clean` first installs what it needs. PYTEST_ARGS goes to pytest, as in PYTEST_ARGS="-k aliasing".
BIN := .venv/bin
CXX_SOURCES = $(shell find codegen examples ir passes python runtime tests tools tracer cmake -name '*.cpp' -o -name '*.h')

# Without this, ccache refuses every file that uses a precompiled header.
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_mtime,include_file_ctime

.PHONY: all setup test demo wheel lint format clean

all: build/build.ninja | setup
	@ninja -C build

setup:
	@tools/setup.sh

build/build.ninja: | setup
	cmake -B build -G Ninja -DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22 \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=-O2 \
	  -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"

test: all
	$(BIN)/lit -sv build/tests/lit
	build/bin/bide_compiler_tests --gtest_brief=1
	$(BIN)/pytest $(PYTEST_ARGS)

demo: all
	@$(BIN)/python examples/train_transformer.py

wheel: all
	@$(BIN)/python tools/make_wheel.py

# clang-tidy reads the build's generated and precompiled headers.
lint: all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-format-22 --dry-run && clang-format-22 --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python tools/tidy.py

format: setup
	@echo clang-format-22 -i && clang-format-22 -i $(CXX_SOURCES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# Keeps .venv, which takes minutes to fill.
clean:
	rm -rf build dist python/bide/lib python/bide/*.so .mypy_cache .pytest_cache .ruff_cache
