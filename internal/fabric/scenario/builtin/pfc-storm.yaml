about: |
  One broken NIC pauses a whole fabric, unless a watchdog cuts it off.
topology: {kind: leaf-spine, hosts: 8, leaves: 2, spines: 1, uplink: {rate: 400Gbps}}
switch: {buffer: 4MiB}
faults: [{storm: h4, at: 50us, for: 20ms}]
traffic:
  - {kind: flows, name: to-broken, from: h0, to: h4, size: 4MB}
  - {kind: flows, name: bystander, from: h2, to: h5, size: 2MB, start: 500us}
variants:
  no-watchdog: {}
  watchdog: {switch: {watchdog: {detect: 1ms, restore: 20ms}}}
