# `docker compose up --build` trains on handwritten digits at four sites, none of which has them all.
# Watch at http://127.0.0.1:8000. The hub and its sites then wait for more runs:
#   docker compose exec coordinator localsgd submit --name second --target digit --model logistic
# `docker compose down --volumes` deletes them all.
name: localsgd

x-container: &container
  image: localsgd:local
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Docker gives each container the host's proxy, which cannot reach this network.
x-no-proxy: &no-proxy
  no_proxy: "*"
  NO_PROXY: "*"

x-site: &site
  <<: *container
  command: >-
    site site.invite --state-dir state --
    localsgd client site.invite --data train.csv --test test.csv
  restart: on-failure:5
  environment:
    <<: *no-proxy
    OMP_NUM_THREADS: 1 # The sites share one machine.
  depends_on:
    coordinator:
      condition: service_healthy

services:
  # Stands in for the operator: it gives each site its invite and its rows, and queues a first run.
  prepare:
    <<: *container
    build:
      context: .
      args: [TORCH_INDEX]
    entrypoint: [python, /src/deploy/prepare_sites.py, hub, "coordinator:50051", /sites]
    environment: # The settings of the first run.
      LOCALSGD_TARGET: digit
      LOCALSGD_MODEL: ${LOCALSGD_MODEL:-mlp}
      LOCALSGD_ROUNDS: ${LOCALSGD_ROUNDS:-100}
    network_mode: none
    volumes:
      - hub:/work
      - alice:/sites/alice
      - bob:/sites/bob
      - carol:/sites/carol
      - dave:/sites/dave

  coordinator:
    <<: *container
    command: [hub]
    restart: unless-stopped
    environment:
      <<: *no-proxy
      LOCALSGD_HTTP: 0.0.0.0:8000
      LOCALSGD_PUBLIC_STATUS: "true" # The port is published on the host's loopback only.
      LOCALSGD_HTTP_HOSTS: coordinator # So no web page can reach that port by a name of its own.
    ports: ["127.0.0.1:${STATUS_PORT:-8000}:8000"]
    volumes: [hub:/work]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 3s
      start_period: 2m
    depends_on:
      prepare:
        condition: service_completed_successfully

  alice:
    <<: *site
    volumes: [alice:/work]
  bob:
    <<: *site
    volumes: [bob:/work]
  carol:
    <<: *site
    volumes: [carol:/work]
  dave:
    <<: *site
    volumes: [dave:/work]

volumes:
  hub:
  alice:
  bob:
  carol:
  dave:
