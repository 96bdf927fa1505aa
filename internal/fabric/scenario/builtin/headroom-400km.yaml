about: |
  At 800 Gb/s over 400 km, one lossless class needs 400 MB of headroom.
  With three quarters of that it drops packets. No switch chip has so much buffer.
mtu: 9000B
topology:
  kind: star
  hosts: 1
  regions: 2
  link: {rate: 800Gbps}
  long_link: {length: 400km}
  links: [{between: [h1, r1.s0], rate: 100Gbps}]
switch: {buffer: 432MB}
hosts: {control: none, resend_timeout: 100ms}
traffic:
  - {kind: flows, from: h0, to: h1, size: 420MB}
variants:
  enough: {}
  too-little: {switch: {buffer: 332MB, pfc: {headroom_pool: 300MB}}}
