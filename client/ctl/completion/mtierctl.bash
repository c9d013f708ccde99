# Completion of mtierctl for bash. Names are other users' text, so nothing here expands them.
# shellcheck shell=bash

# Sets words to the line so far, unquoted; COMP_WORDS keeps the quotes, and splits at = and :.
# Sets quote to the one that is open, and kept to how much of the last word precedes $1.
_mtierctl_split() {
  local line=${COMP_LINE:0:COMP_POINT} word='' begun='' char i
  for ((i = 0; i < ${#line}; i++)); do
    char=${line:i:1}
    if [[ -z $quote && $char == [[:space:]] ]]; then
      [[ -z $begun ]] || words+=("$word")
      word='' begun=''
    else
      begun=yes
      if [[ $char == "$quote" ]]; then
        quote=''
      elif [[ -z $quote && $char == [\"\'] ]]; then
        quote=$char
      elif [[ $char == \\ && (-z $quote || $quote${line:i+1:1} == \"[\$\`\"\\]) ]]; then
        word+=${line:++i:1}
      else
        word+=$char
      fi
    fi
    ((i >= ${#line} - ${#1})) || kept=${#word}
  done
  words+=("$word")
}

# Offers $1, written so that it means itself within the open quote.
_mtierctl_offer() {
  local text='' char i
  for ((i = 0; i < ${#1}; i++)); do
    char=${1:i:1}
    case $quote:$char in
      :[-A-Za-z0-9_./+,%=:] | ?:[!\'\"\$\`\\!] | \':[!\'] | \":\' | :[![:ascii:]]) text+=$char ;;
      \':\' | \":!) text+=$quote\\$char$quote ;;
      *) text+=\\$char ;;
    esac
  done
  # Readline takes a quote at either end for the one that opens or closes the word.
  [[ -z $quote || $text != *"$quote" ]] || text+=$quote
  [[ -z $quote || $text != "$quote"* ]] || text=$quote$text
  COMPREPLY+=("$text")
}

_mtierctl() {
  local words=() quote='' kept=0 answer name
  COMPREPLY=()
  _mtierctl_split "$2"
  mapfile -t answer < <("${words[0]/#\~\//$HOME/}" __complete "${words[@]:1}" 2>/dev/null)
  case ${answer[0]-} in
    files) compopt -o default ;;
    commands)
      compopt -o filenames
      mapfile -t COMPREPLY < <(compgen -c -- "$2")
      ;;
    words)
      for name in "${answer[@]:1}"; do
        name=${name%%$'\t'*}
        [[ $name != "${words[-1]}"* ]] || _mtierctl_offer "${name:kept}"
      done
      ;;
  esac
}

complete -F _mtierctl mtierctl
