// Package stream_test runs other people's protocols and programs over streams,
// and streams over links that are really cut.
package stream_test
