# From the repository's root: docker build -f deploy/Dockerfile -t ckptd .
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
COPY pyproject.toml README.md LICENSE /source/
COPY ckptd /source/ckptd
RUN python3 -m venv /opt/ckptd \
    && /opt/ckptd/bin/pip install --no-cache-dir /source \
    && /opt/ckptd/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/ckptd /opt/ckptd
ENV PATH=/opt/ckptd/bin:$PATH CKPTD_STATUS_FILE=/tmp/ckptd-status.json
# Run it as the trainer's user instead, if that is another: weights are often readable by their owner alone.
USER 1000:1000
ENTRYPOINT ["ckptd"]
CMD ["run"]
