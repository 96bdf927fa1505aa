about: |
  Shortest paths round a ring make PFC deadlock, so the first variant never finishes.
topology:
  kind: graph
  switches: [s0, s1, s2, s3, s4]
  links:
    - between: [h0, s0]
    - between: [h1, s1]
    - between: [h2, s2]
    - between: [h3, s3]
    - between: [h4, s4]
    - between: [s0, s1]
    - between: [s1, s2]
    - between: [s2, s3]
    - between: [s3, s4]
    - between: [s4, s0]
switch: {buffer: 2MiB}
hosts: {control: none}
traffic:
  - {kind: flows, from: h0, to: h2, size: 1MB}
  - {kind: flows, from: h1, to: h3, size: 1MB}
  - {kind: flows, from: h2, to: h4, size: 1MB}
  - {kind: flows, from: h3, to: h0, size: 1MB}
  - {kind: flows, from: h4, to: h1, size: 1MB}
variants:
  pfc: {}
  watchdog: {switch: {watchdog: {detect: 1ms, restore: 1ms}}}
  extended: {hosts: {mode: extended, control: farwire}, switch: {pfc: off}}
