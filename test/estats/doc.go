// Package estats tests the telemetry and the doctor from outside, with real processes in
// network namespaces of their own.
package estats
