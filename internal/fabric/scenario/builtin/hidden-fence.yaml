about: |
  A NIC that fences each request behind the last sends one message a round trip.
topology: {kind: star, hosts: 1, regions: 2, long_link: {length: 10km}}
traffic:
  - {kind: flows, from: h0, to: h1, size: 6400KB, message: 64KB, depth: 32}
variants:
  healthy: {}
  fenced: {hosts: {hidden_fence: on}}
