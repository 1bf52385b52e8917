fn main() -> std::process::ExitCode {
    meshtune::run()
}
