#compdef mtierctl
# Completion of mtierctl for zsh. Names are other users' text, and compadd quotes them.

_mtierctl() {
  local -a answer described names
  local line program=${(Q)words[1]}
  answer=("${(@f)$("${program/#\~\//$HOME/}" __complete "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" \
    2>/dev/null)}")
  case $answer[1] in
    files)
      compset -P 1 '--*='
      _files
      ;;
    commands) _command_names -e ;;
    words)
      for line in "${(@)answer[2,-1]}"; do
        if [[ $line == *$'\t'* ]]; then described+=("${line/$'\t'/:}"); else names+=("$line"); fi
      done
      if ((${#described})); then _describe mtierctl described; else compadd -a names; fi
      ;;
  esac
}

# Loaded from $fpath, or sourced.
if [[ $funcstack[1] == _mtierctl ]]; then _mtierctl "$@"; else compdef _mtierctl mtierctl; fi
