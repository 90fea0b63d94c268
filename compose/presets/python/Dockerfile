# Python and git.
# The base needs Python 3 with venv, git and bash.
ARG BASE=python:3.13-bookworm
FROM ${BASE}

# A sandbox cannot write to its image, so pip falls back to ~/.local, which this venv allows.
RUN python3 -m venv --system-site-packages /opt/python
ENV PATH=/sandbox/home/.local/bin:/opt/python/bin:${PATH} PIP_DISABLE_PIP_VERSION_CHECK=1
