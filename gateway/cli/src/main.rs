fn main() -> std::process::ExitCode {
    bulkhead::main()
}
