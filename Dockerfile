# One image for the scheduler, the workers and JupyterLab.
FROM python:3.12.15-slim-bookworm

ENV NUMBA_CACHE_DIR=/var/cache/shuttle \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1

COPY pyproject.toml README.md LICENSE /opt/shuttle/
COPY src /opt/shuttle/src
# pip compiles the bytecode of what it installs; the base image has none for Python's own library.
RUN pip install '/opt/shuttle[dataframe,hdfs,zookeeper]' 'bokeh>=3.1' 'jupyterlab>=4.4,<5' \
    && python -m compileall -q -x '/(site-packages|tests?)/' /usr/local/lib/python3.12

# Kernels are cached for the CPU that builds. For other hosts, build and run with this as "generic".
ARG NUMBA_CPU_NAME
# Open to whichever user runs, so that kernels for another CPU are compiled once in a container.
RUN shuttle compile && chmod -R a+rwX "$NUMBA_CACHE_DIR"

ARG UID=1000
RUN useradd --uid "$UID" --no-log-init --create-home --shell /bin/bash shuttle
USER shuttle
WORKDIR /home/shuttle
CMD ["shuttle", "--help"]
