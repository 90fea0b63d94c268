CARGO ?= cargo
PROFILE ?= release
BIN ?= bin
# A dev build is for the tests, so it compiles them too.
TARGETS ?= $(if $(filter dev,$(PROFILE)),--all-targets)

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
OUT = $(TARGET_DIR)/$(shell rustc --print host-tuple)/$(patsubst dev,debug,$(PROFILE))
BINARIES := bulkhead $(shell cat compose/binaries.txt)
DOCKER_SOCKET := $(or $(patsubst unix://%,%,$(DOCKER_HOST)),/var/run/docker.sock)

# Linked by libFuzzer, so only `lint` and `fuzz` touch that crate.
WORKSPACE := --locked --workspace --exclude bulkhead-fuzz
# Built by the guest's build script, which clippy and rustfmt do not follow.
PRELOAD := isolator/guest/preload/statx.rs
PUBLIC_API := proto/bulkhead/gateway
API_IMAGE := proto/released.binpb

# Tests have a build of their own, so that they leave `bin` alone.
TEST_BIN := $(abspath $(TARGET_DIR))/test-bin
TEST_BUILD := PROFILE=dev BIN=$(TEST_BIN)
BENCH_BIN := $(abspath $(TARGET_DIR))/bench-bin

# Tests spend much of their time waiting for the engine.
export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 1)))
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.NOTPARALLEL:
.PHONY: chaos advisories bench api-image dist test-install build demo gvisor fuzz test lint tools test-build test-rust test-demo test-redteam

## Static binaries, in bin/.
build:
	$(CARGO) build $(WORKSPACE) --exclude bulkhead-bench --profile $(PROFILE) $(TARGETS)
	@install -d $(BIN)
	@install -s $(addprefix $(OUT)/,$(BINARIES)) $(BIN)
	@echo "docker:x:$$(stat -Lc %g $(DOCKER_SOCKET) 2>/dev/null || echo 0):" >$(BIN)/group
	@test $(BIN) != bin || grep -qs ^COMPOSE_FILE= .env || cat compose/prebuilt.env >>.env

## A tarball of the binaries and its SHA-256, in dist/.
dist: build
	@scripts/dist.sh $(BIN) dist

## Starts the demo posture and has an agent work in it. It needs no key.
demo: build
	@scripts/demo.sh $(BIN)/bulkhead

## Installs gVisor and registers it with the running engine.
gvisor:
	scripts/gvisor.sh

## Every check. It gets its own tools and images, and gVisor.
test: tools gvisor
	scripts/test-images.sh & images=$$!; $(MAKE) lint; status=$$?; wait $$images && exit $$status
	$(MAKE) test-rust test-demo test-redteam

## Speed, scale and leaks, each beside its baseline. ONLY='run exec' picks topics; PERCENT=10 cuts the counts.
bench: tools gvisor
	$(MAKE) build PROFILE=release BIN=$(BENCH_BIN)
	$(CARGO) build $(WORKSPACE) --release --bin bulkhead-bench
	BULKHEAD_BIN=$(BENCH_BIN) scripts/bench.sh $(dir $(OUT))release/bulkhead-bench \
		--output $(TARGET_DIR)/bench.json $(if $(PERCENT),--percent $(PERCENT)) $(ONLY)

## Kills services at random under load. `test` has a short run. SEED=n repeats one's choices.
chaos: KILLS ?= 200
chaos: SEED ?= $(shell date +%s)
chaos: build gvisor
	scripts/test-images.sh busybox
	KILLS=$(KILLS) SEED=$(SEED) BULKHEAD_BIN=$(abspath $(BIN)) \
		$(CARGO) test $(WORKSPACE) --test e2e chaos:: -- --nocapture

## Ten minutes of each fuzz target. It is not part of `test`.
fuzz:
	scripts/fuzz.sh

## `cargo install --git` from a clone of HEAD, and a walk through the result. It is not part of `test`.
test-install: tools
	tests/install/cargo.sh $(INSTALL_FLAGS)

## Records the public API as it is now, for `lint` to hold later ones to. Run it at each release.
api-image: tools
	buf build proto --path $(PUBLIC_API) --exclude-source-info --output $(API_IMAGE)

## Checks the dependencies against RustSec's database, which it downloads. It is not part of `test`.
advisories: tools
	cargo-deny --locked check advisories

tools:
	scripts/tools.sh

lint: tools
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- --deny warnings
	rustfmt --check --edition 2024 $(PRELOAD)
	clippy-driver --edition 2024 --crate-type cdylib -Cpanic=abort --emit metadata --out-dir $(TARGET_DIR) \
		--deny warnings $(PRELOAD)
	cargo-deny --locked check licenses bans sources
	buf lint proto
	buf breaking proto --against $(API_IMAGE)
	buf format --diff --exit-code proto
	shellcheck --external-sources $$(git ls-files '*.sh' .ci/run)
	actionlint
	ruff check --quiet .
	ruff format --check --quiet .
	PATH="$(CURDIR)/.tools/venv/bin:$$PATH" examples/python/generate.sh
	mypy --strict --cache-dir $(TARGET_DIR)/mypy --python-executable .tools/venv/bin/python \
		$$(git ls-files '*.py' ':!tests')
	cd services/dashboard && biome ci --error-on-warnings && tsc

test-build: tools gvisor
	scripts/test-images.sh
	$(MAKE) build $(TEST_BUILD)

# The end-to-end tests' shared deployments are removed after they exit, under this lock.
test-rust: test-build
	BULKHEAD_BIN=$(TEST_BIN) $(CARGO) test $(WORKSPACE) --all-targets --no-fail-fast; \
	status=$$?; flock $(TEST_BIN)/cleanup.lock true; exit $$status

test-demo: test-build
	tests/demo.sh $(TEST_BUILD)

test-redteam: test-build
	BULKHEAD_BIN=$(TEST_BIN) tests/redteam.sh $(TARGET_DIR)
