about: |
  Switches that disagree on encrypting pauses discard them, and lossless traffic is lost.
topology:
  kind: star
  hosts: 2
  regions: 2
  long_link: {rate: 400Gbps, length: 2km}
switch: {buffer: 4MiB}
hosts: {control: none, resend_timeout: 1ms}
traffic:
  - {kind: incast, from: h0-h1, to: h2, size: 4MB}
variants:
  agreed: {}
  mismatched: {topology: {long_link: {pauses_lost: on}}}
