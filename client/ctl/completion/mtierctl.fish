# Completion of mtierctl for fish. Names are other users' text, and fish quotes them.

function __mtierctl_complete
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    set -l program (string replace -r '^~/' "$HOME/" -- $words[1])
    set -e words[1]
    command -q -- $program; or return
    set -l answer ($program __complete $words "$typed" 2>/dev/null)
    switch "$answer[1]"
        case files
            __fish_complete_path (string replace -r '^--[a-z-]+=' '' -- "$typed")
        case commands
            __fish_complete_command
        case words
            set -e answer[1]
            string join \n -- $answer
    end
end

complete -c mtierctl -f -a '(__mtierctl_complete)'
