name: turnkeeper

services:
  gateway:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: turnkeeper
    pull_policy: build
    restart: unless-stopped
    # Each is passed on if it is set in your shell.
    environment:
      - OPENCLAW_GATEWAY_TOKEN
      - ANTHROPIC_API_KEY
      - OPENAI_API_KEY
    ports:
      # Loopback only: the gateway has no TLS of its own. See nginx.conf.
      - 127.0.0.1:18789:18789
    volumes:
      - state:/data
    # The gateway gives running turns 8 s, and then says goodbye and saves its stores.
    stop_grace_period: 30s
    init: true
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    ulimits:
      nofile: 65536

volumes:
  state:
