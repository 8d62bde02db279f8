# docker build --file docker/cpu.Dockerfile --tag edgeproof:cpu .
ARG BASE=python:3.12-slim
FROM ${BASE}

RUN --mount=type=bind,target=/source,rw \
    python3 -m venv /opt/edgeproof \
    && /opt/edgeproof/bin/pip install --no-cache-dir "/source[cpu]"

RUN useradd --create-home --uid 10001 edgeproof
USER 10001
ENV PATH="/opt/edgeproof/bin:$PATH" EDGEPROOF_BACKEND=cpu
EXPOSE 8000
# Mount the bundle at /bundle, and set EDGEPROOF_API_KEY or add --no-auth.
HEALTHCHECK --start-period=10s CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); c.request('GET', '/v2/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["edgeproof", "serve", "/bundle", "--name", "model", "--host", "0.0.0.0"]
