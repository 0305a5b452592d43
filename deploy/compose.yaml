# THREADLINE_TOKEN=... POSTGRES_PASSWORD=... docker compose -f deploy/compose.yaml up
services:
  threadline:
    build: { context: .., dockerfile: deploy/Dockerfile }
    environment:
      THREADLINE_DB: postgresql://postgres@postgres/postgres
      PGPASSWORD: ${POSTGRES_PASSWORD:?Choose a password for the database}
      THREADLINE_TOKEN: ${THREADLINE_TOKEN:?Choose a token}
    ports: ["127.0.0.1:8440:8440"]
    depends_on:
      postgres: { condition: service_healthy }
    stop_grace_period: 30s # Longer than --drain.
    restart: unless-stopped

  postgres:
    image: postgres:15
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password for the database}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "postgres"]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  postgres:
