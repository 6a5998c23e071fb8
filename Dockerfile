# Two targets: `full`, the default, and `slim`, which has no embedded engine and needs a ClickHouse server.
FROM python:3.11-slim-bookworm AS build-slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY deploy/requirements-slim.txt deploy/
RUN python -m venv /opt/jetstream-ingest \
    && /opt/jetstream-ingest/bin/pip install --no-deps --requirement deploy/requirements-slim.txt
COPY pyproject.toml README.md LICENSE ./
COPY jetstream_ingest jetstream_ingest
RUN /opt/jetstream-ingest/bin/pip install --no-deps .

FROM build-slim AS build-full
COPY deploy/requirements.txt deploy/
RUN /opt/jetstream-ingest/bin/pip install --no-deps --requirement deploy/requirements.txt

FROM python:3.11-slim-bookworm AS runtime
RUN useradd --uid 10001 --user-group --home-dir /var/lib/jetstream-ingest --shell /usr/sbin/nologin ingest \
    && install --directory --owner ingest --group ingest /var/lib/jetstream-ingest
ENV PATH=/opt/jetstream-ingest/bin:$PATH JETSTREAM_INGEST_LISTEN=0.0.0.0:9464
USER 10001:10001
# The default archive and warehouse folders are under data/ here: mount a volume to keep them.
WORKDIR /var/lib/jetstream-ingest
EXPOSE 9464
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['JETSTREAM_INGEST_LISTEN'].rpartition(':')[2]), timeout=5); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["jetstream-ingest"]
CMD ["run"]

FROM runtime AS slim
COPY --from=build-slim /opt/jetstream-ingest /opt/jetstream-ingest

FROM runtime AS full
COPY --from=build-full /opt/jetstream-ingest /opt/jetstream-ingest
