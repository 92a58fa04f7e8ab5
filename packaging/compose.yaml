# Two nodes and their database. Make the two secrets first: see docs/installing.md.
name: saltgate

x-node: &node
  build:
    context: ..
    dockerfile: packaging/Containerfile
  restart: unless-stopped
  depends_on:
    database:
      condition: service_healthy
  networks: [default, store]
  configs:
    - source: settings
      target: /etc/saltgate/saltgate.toml
  secrets:
    - store_password
    - source: master_key
      target: /var/lib/saltgate/master.pem
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # It reaps what a policy hook leaves behind.
  init: true
  # Longer than a drain.
  stop_grace_period: 20s
  ulimits:
    core: 0
    nofile: 262144

services:
  node1:
    <<: *node
    ports: ["4506:4506"]
    volumes: ["node1:/var/lib/saltgate"]

  node2:
    <<: *node
    ports: ["4507:4506"]
    volumes: ["node2:/var/lib/saltgate"]

  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: saltgate
      POSTGRES_PASSWORD_FILE: /run/secrets/store_password
    secrets: [store_password]
    networks: [store]
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that sets the database up listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=saltgate]
      interval: 2s
      retries: 30

networks:
  store:
    internal: true

volumes:
  node1:
  node2:
  database:

configs:
  settings:
    file: node.toml

secrets:
  master_key:
    file: secrets/master.pem
  store_password:
    file: secrets/store_password
