# A coordinator and an agent, published on loopback. docs/install.md says how to make the tokens.
x-allot: &allot
  image: allot
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  coordinator:
    <<: *allot
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    pull_policy: build
    command: [allot-coordinator]
    environment:
      ALLOT_LISTEN: 0.0.0.0:7400
      ALLOT_ADMIN_TOKEN_FILE: /run/secrets/admin-token
      ALLOT_AGENT_TOKEN_FILE: /run/secrets/agent-token
    secrets: [admin-token, agent-token]
    ports: ["127.0.0.1:7400:7400"]
    volumes: ["coordinator:/data"]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:7400/readyz"]
      interval: 5s
      start_period: 15s

  agent:
    <<: *allot
    pull_policy: never # The coordinator's service builds the image.
    command: [allot-agent]
    environment:
      ALLOT_LISTEN: 0.0.0.0:7401
      ALLOT_COORDINATOR: http://coordinator:7400
      ALLOT_TOKEN_FILE: /run/secrets/agent-token
      ALLOT_CLIENT_TOKEN_FILE: /run/secrets/client-token
    secrets: [agent-token, client-token]
    ports: ["127.0.0.1:7401:7401"]
    volumes: ["agent:/data"]
    depends_on: [coordinator]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:7401/readyz"]
      interval: 5s
      start_period: 15s

secrets:
  admin-token: {file: secrets/admin-token}
  agent-token: {file: secrets/agent-token}
  client-token: {file: secrets/client-token}

volumes:
  agent:
  coordinator:
