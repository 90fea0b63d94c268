# Codex, from OpenAI's package on PyPI.
# The base needs Python 3 with venv, git and bash.
ARG BASE=python:3.13-bookworm
FROM ${BASE}

# A sandbox cannot write to its image, so pip falls back to ~/.local, which this venv allows.
RUN python3 -m venv --system-site-packages /opt/python
ENV PATH=/sandbox/home/.local/bin:/opt/python/bin:${PATH} PIP_DISABLE_PIP_VERSION_CHECK=1

# `bulkhead preset use --wheels` adds its wheels to these files, and `--no-index` to the requirements.
COPY . /opt/preset/
RUN pip install --no-cache-dir --no-deps --only-binary :all: --find-links /opt/preset \
        --target /opt/codex --requirement /opt/preset/requirements.txt \
    && install /opt/preset/codex.sh /opt/python/bin/codex \
    && install -D -m 644 /opt/preset/config.toml /etc/codex/config.toml
