package stream

const childVariable = "FARWIRE_STREAM_TEST_CHILD"

func runChild(string) {}
