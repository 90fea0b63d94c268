fn main() -> std::process::ExitCode {
    bulkhead_guest::main()
}
