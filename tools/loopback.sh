#!/bin/sh
# Runs a command in a network namespace that has only loopback, because horovodrun listens on every
# interface. With its own process namespace too, no worker outlives the command.
exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc \
  sh -c 'ip link set lo up && exec "$@"' sh "$@"
