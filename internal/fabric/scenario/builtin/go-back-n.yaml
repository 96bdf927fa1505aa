about: |
  On a long link that loses packets, go-back-N resends a round trip of data for each.
  Selective repeat resends only what was lost, and link-level retry hides the loss.
mtu: 4096B
topology: {kind: star, hosts: 1, regions: 2, long_link: {length: 10km, ber: 3e-8}}
traffic:
  - {kind: flows, from: h0, to: h1, size: 50MB}
hosts: {control: none, resend_timeout: 500us}
variants:
  go-back-n: {}
  selective-repeat: {hosts: {mode: extended}}
  link-retry: {topology: {long_link: {retry: on}}}
  fec: {topology: {long_link: {fec: on}}}
