"""What `make test-gpu` and `make test-npu` run on. docs/testing_a_machine.md is the manual."""
