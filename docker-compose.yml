# One study, with each client in its own container. See docs/deployment.md.
#
#   FOLDER=~/work STUDY=mine.toml CLIENTS=4 RUN_AS="$(id -u):$(id -g)" docker compose up --build
name: fedgap

x-role: &role
  build: .
  user: ${RUN_AS:-1000:1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck: # the link answers
    test:
      - CMD
      - python
      - -c
      - |
        import http.client, ssl
        link = http.client.HTTPSConnection("link", 9470, context=ssl._create_unverified_context())
        link.request("GET", "/health")
        assert link.getresponse().status == 200
    interval: 5s
    timeout: 10s
    start_period: 60s

x-study-directory: &study-directory
  type: bind
  source: ${FOLDER:-.}
  target: /study
  bind: { create_host_path: false } # Docker would make it, for root

services:
  link:
    <<: *role
    command: fedgap link --listen 0.0.0.0:9470 --credentials /credentials/link
    volumes: ["credentials:/credentials"]
    restart: on-failure:3

  node:
    <<: *role
    command: >-
      fedgap node "${STUDY:-digits}" ${CLIENTS:+--set clients=}${CLIENTS:-}
      --link link:9470 --credentials /credentials/link
    volumes:
      - credentials:/credentials:ro
      - { <<: *study-directory, read_only: true }
    deploy: { replicas: "${CLIENTS:-10}" }
    depends_on: { link: { condition: service_healthy } }
    restart: on-failure:3

  server:
    <<: *role
    command: >-
      fedgap server "${STUDY:-digits}" ${CLIENTS:+--set clients=}${CLIENTS:-} --nodes ${CLIENTS:-10}
      --link link:9470 --credentials /credentials/link ${OUT:+--out "}${OUT:-}${OUT:+"}
    environment:
      FEDGAP_OUT_NAME: OUT # what messages call --out
    volumes:
      - credentials:/credentials:ro
      - *study-directory
    depends_on: { link: { condition: service_healthy } }

  # Makes `docker compose up` fail if the server does.
  status:
    <<: *role
    command: "true"
    healthcheck: { disable: true }
    depends_on: { server: { condition: service_completed_successfully } }

networks:
  default: { internal: true }

volumes:
  credentials: # in memory, and made anew once all the containers have stopped
    driver_opts: { type: tmpfs, device: tmpfs, o: mode=1777 }
