# The service, Redis, and the sandbox with its fleet fishing:
#
#     docker compose --file docker/docker-compose.yml up --build
#
# For real systems, set GEARSYNC_PROFILE=real. docs/deploying.md says what real.toml and real.env hold.
# Each profile is a separate project, so a command for one never replaces or deletes the other.
name: gearsync-${GEARSYNC_PROFILE:-sandbox}

services:
  gearsync:
    build: ..
    environment:
      GEARSYNC_CONFIG: /etc/gearsync.toml
      REDIS_HOST: redis
    env_file: ${GEARSYNC_PROFILE:-sandbox}.env
    volumes:
      - ./${GEARSYNC_PROFILE:-sandbox}.toml:/etc/gearsync.toml:ro
    ports:
      - 127.0.0.1:8080:8080
    depends_on:
      redis:
        condition: service_healthy
    restart: unless-stopped

  redis:
    extends:
      file: redis-profiles.yml
      service: ${GEARSYNC_PROFILE:-sandbox}
    image: redis:8-alpine
    command: [redis-server, --appendonly, "yes"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
    restart: unless-stopped

  sandbox:
    build: ..
    command: [gearsync, sandbox, --host, 0.0.0.0, --port, "8900"]
    environment:
      PORT: "8900" # for the image's health check
    ports:
      - 127.0.0.1:8900:8900

volumes:
  sandbox-state:
  real-state:
    name: gearsync_state
    external: true # so that `down --volumes` cannot delete the journal
