# A Prefect server on PostgreSQL, a worker for the pool `shardmill`, and with `--profile serve` the live model.
# See docs/guides/scheduling.md.
name: shardmill

x-shardmill: &shardmill
  build: {context: .., dockerfile: infra/Dockerfile, target: cpu}
  platform: linux/amd64  # tfx-bsl has no build for Linux on Arm
  init: true
  restart: unless-stopped

services:
  database:
    image: postgres:16-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_DB: prefect
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 20

  server:
    <<: *shardmill
    command: [shardmill, ui, --host, 0.0.0.0]
    depends_on:
      database: {condition: service_healthy}
    environment:
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?choose USER:PASSWORD for Prefect}
      PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
      PREFECT_SERVER_DATABASE_HOST: database
      PREFECT_SERVER_DATABASE_NAME: prefect
      PREFECT_SERVER_DATABASE_USER: prefect
      PREFECT_SERVER_DATABASE_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    ports: ["127.0.0.1:4200:4200"]
    volumes: [server:/prefect]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]
      interval: 10s
      start_period: 5m

  worker:
    <<: *shardmill
    command: [prefect, worker, start, --pool, shardmill, --type, process, --limit, "1"]
    user: ${PROJECT_USER:-1000}
    depends_on:
      server: {condition: service_healthy}
    environment:
      PREFECT_API_URL: http://server:4200/api
      PREFECT_API_AUTH_STRING: ${PREFECT_AUTH:?choose USER:PASSWORD for Prefect}
      PREFECT_UI_URL: http://127.0.0.1:4200/v2
    volumes:
      - ${PROJECT:?give the absolute path of the folder that holds pipeline.yaml}:/project
      - ./prefect.yaml:/etc/shardmill/prefect.yaml:ro

  model:
    <<: *shardmill
    profiles: [serve]
    command: [shardmill, serve, /project/pipeline.yaml, --host, 0.0.0.0]
    user: ${PROJECT_USER:-1000}
    environment:
      SHARDMILL_SERVE_TOKEN: ${SHARDMILL_SERVE_TOKEN:-}  # without one, the server says so and does not start
    ports: ["127.0.0.1:8501:8501"]
    volumes: ["${PROJECT:?give the absolute path of the folder that holds pipeline.yaml}:/project:ro"]
    stop_grace_period: 30s

volumes:
  database:
  server:
