# What scripts/prove-systemd runs inside its container.
set -uo pipefail

check() {
  eval "$2" >/dev/null 2>&1 && echo "ok      $1" && return
  echo "FAILED  $1"
  journalctl --no-pager --lines 40
  exit 1
}
within() {
  local end=$((SECONDS + $1))
  until eval "$2"; do ((SECONDS < end)) && sleep 0.1 || return; done
}
reads() { [[ $(timeout 2 "${@:2}" cat "$1/hello") == hello ]]; }
as() { setpriv --reuid "$1" --regid "$1" --clear-groups "${@:2}"; }
main() { systemctl show --value --property MainPID arrayfs; }
engine() { arrayfs status /mnt/unit --json | sed -n 's/.*"pid": \([0-9]*\).*/\1/p' | head -1; }

check "the fstab line is mounted at boot" "reads /mnt/fstab"
check "an offline fstab line fails, and the boot goes on" "systemctl is-failed mnt-offline.mount"
check "systemd unmounts it" "systemctl stop mnt-fstab.mount && ! mountpoint /mnt/fstab"
check "the unit is ready, with its mount" "systemctl is-active arrayfs && reads /mnt/unit"
check "another user reads it" "reads /mnt/unit setpriv --reuid 61000 --regid 61000 --clear-groups"
pid=$(engine)
check "the engine runs as arrayfs" "grep -P '^Uid:(\t$(id -u arrayfs)){4}' /proc/$pid/status"
check "with no capability" "grep -P '^CapPrm:\t0+$' /proc/$pid/status"
check "the cache is private" "[[ \$(stat -c %U%a /var/cache/arrayfs/arrayfs-v1) == arrayfs700 ]]"
check "root can look at it" "arrayfs cache | grep ' 1 objects'"
check "a reload leaves the mount alone" "systemctl reload arrayfs && sleep 1 && [[ \$(engine) == $pid ]]"
cp /etc/arrayfs/arrayfs.toml /srv/good.toml
echo 'ttl = "soon"' >>/etc/arrayfs/arrayfs.toml
check "a reload of a bad file fails" "! systemctl reload arrayfs && reads /mnt/unit"
cp /srv/good.toml /etc/arrayfs/arrayfs.toml
kill -KILL "$pid"
check "a killed mount is back within 5 s" "within 5 'reads /mnt/unit'"
check "the journal has it as an error" "journalctl -u arrayfs -p err | grep 'mounting it again'"

home=$(getent passwd backup | cut -d: -f6)
mkdir -p "$home/.config/arrayfs" /srv/own /run/systemd/system/user@.service.d
printf '[[mount]]\nsource = "/srv/buckets/data"\nmountpoint = "/srv/own"\n' \
  >"$home/.config/arrayfs/arrayfs.toml"
chown backup /srv/own
# A login would set this.
printf '[Service]\nEnvironment=XDG_RUNTIME_DIR=/run/user/%%i\n' \
  >/run/systemd/system/user@.service.d/runtime.conf
systemctl daemon-reload
uid=$(id -u backup)
own="as $uid env XDG_RUNTIME_DIR=/run/user/$uid systemctl --user"
check "the user unit starts" "systemctl start user@$uid && $own start arrayfs"
check "its user reads it, and root does not" "as $uid cat /srv/own/hello && ! reads /srv/own"
check "it stops and leaves no mount" "$own stop arrayfs && ! grep /srv/own /proc/mounts"

old=$(main)
kill -STOP "$old"
check "the watchdog replaces a stuck daemon" \
  "within 90 '[[ \$(main) != $old ]] && systemctl is-active arrayfs && reads /mnt/unit'"
check "stopping leaves no mount" "systemctl stop arrayfs && ! grep /mnt/unit /proc/mounts"
echo PROVED
