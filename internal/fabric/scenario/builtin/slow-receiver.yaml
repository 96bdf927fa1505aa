about: |
  Loopback and outside traffic together overload a host's PCIe bus.
  The NIC pauses its switch, too briefly each time for the watchdog to notice.
topology: {kind: star, hosts: 2}
switch: {watchdog: {detect: 1ms, restore: 1ms}}
hosts: {pcie: 110Gbps}
variants:
  loopback:
    traffic:
      - {kind: flows, name: outside, from: h1, to: h0, size: 10MB}
      - {kind: flows, name: loopback, from: h0, to: h0, size: 20MB}
  no-loopback:
    traffic:
      - {kind: flows, name: outside, from: h1, to: h0, size: 10MB}
