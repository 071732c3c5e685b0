# Four sshd hosts. `docker/cluster up` starts them, lets you in, and writes their inventory.
name: sshmr

x-worker: &worker
  image: sshmr-worker
  pull_policy: never
  init: true # reaps orphans, as a real host does
  cap_add: [NET_ADMIN] # lets tests cut and slow the container's own links
  ports: ["127.0.0.1::22"]
  volumes: [/data]
  tmpfs: ["/small:size=${SMALL_DISK:-8m},mode=1777,exec"] # a work_dir that soon fills up
  stop_grace_period: 1s
  healthcheck:
    test: [CMD, bash, -c, "read -r -t 5 banner </dev/tcp/127.0.0.1/22"]
    interval: 1s
    retries: 30

services:
  worker1:
    <<: *worker
    hostname: worker1
    build: # once, for all four
      context: .
      args: [BASE_IMAGE]
  worker2:
    <<: *worker
    hostname: worker2
  worker3:
    <<: *worker
    hostname: worker3
  worker4:
    <<: *worker
    hostname: worker4
