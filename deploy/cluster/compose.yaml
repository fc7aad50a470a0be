# Three gateways on one PostgreSQL, behind HAProxy. See docs/cluster.md.
name: turnkeeper-cluster

services:
  database:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: turnkeeper
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD.}
    volumes:
      - database:/var/lib/postgresql
    shm_size: 256m
    healthcheck:
      # Over TCP: the server that first fills the volume listens only on its socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, turnkeeper]
      interval: 2s
      retries: 30

  gateway:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    image: turnkeeper
    pull_policy: build
    command: [gateway, --bind, lan, --database, "postgresql://turnkeeper@database/turnkeeper"]
    deploy:
      replicas: 3
    depends_on:
      database:
        condition: service_healthy
    restart: unless-stopped
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD}
      OPENCLAW_GATEWAY_TOKEN: ${OPENCLAW_GATEWAY_TOKEN:?Set OPENCLAW_GATEWAY_TOKEN.}
      OPENCLAW_CONFIG_PATH: /config/turnkeeper.json
      ANTHROPIC_API_KEY:
      OPENAI_API_KEY:
    volumes:
      - ./turnkeeper.json:/config/turnkeeper.json:ro
    tmpfs:
      - /data:uid=10001,gid=10001,mode=0700
      - /tmp
    stop_grace_period: 30s
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 65536

  proxy:
    image: haproxy:3.2-alpine
    restart: unless-stopped
    depends_on: [gateway]
    ports:
      # Loopback only: there is no TLS here.
      - 127.0.0.1:18789:18789
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    read_only: true
    cap_drop: [ALL]
    ulimits:
      nofile: 65536

networks:
  default:
    ipam:
      config:
        - subnet: 172.29.89.0/24 # The trustedProxies of turnkeeper.json.

volumes:
  database:
