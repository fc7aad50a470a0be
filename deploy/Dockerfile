# From the top of the repository: docker build -f deploy/Dockerfile -t turnkeeper .

FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY deploy/requirements.txt ./
RUN python -m venv /opt/turnkeeper \
    && /opt/turnkeeper/bin/pip install --no-cache-dir --no-deps -r requirements.txt
COPY pyproject.toml README.md ./
COPY src src
# The pins are all that gets installed. The check fails the build if they have fallen behind.
RUN /opt/turnkeeper/bin/pip install --no-cache-dir --no-deps . \
    && /opt/turnkeeper/bin/pip check \
    && /opt/turnkeeper/bin/python -c "import psycopg"

FROM python:3.11-slim-bookworm
RUN groupadd --gid 10001 turnkeeper \
    && useradd --uid 10001 --gid 10001 --home-dir /data --no-create-home turnkeeper \
    && install -d -o 10001 -g 10001 -m 0700 /data
COPY --from=build /opt/turnkeeper /opt/turnkeeper
ENV PATH=/opt/turnkeeper/bin:$PATH \
    OPENCLAW_STATE_DIR=/data \
    OPENCLAW_GATEWAY_PORT=18789
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 18789
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-I", "-c", "import http.client, os, sys; gateway = http.client.HTTPConnection('127.0.0.1', int(os.environ['OPENCLAW_GATEWAY_PORT']), timeout=4); gateway.request('GET', '/readyz'); sys.exit(gateway.getresponse().status != 200)"]
ENTRYPOINT ["turnkeeper"]
CMD ["gateway", "--bind", "lan"]
