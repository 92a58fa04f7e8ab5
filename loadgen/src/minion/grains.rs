//! The grains of a made-up Debian virtual machine. A master parses them, hands them to every
//! template and caches them, so their bulk is part of what a pillar costs.

use saltgate_proto::wire::pack::{Dialect, Packer};
use serde_json::{Value, json};

const CPU_FLAGS: &str = "fpu vme de pse tsc msr pae mce cx8 apic sep mtrr pge mca cmov pat pse36 \
    clflush mmx fxsr sse sse2 ss ht syscall nx pdpe1gb rdtscp lm constant_tsc rep_good nopl \
    xtopology nonstop_tsc cpuid tsc_known_freq pni pclmulqdq ssse3 fma cx16 pcid sse4_1 sse4_2 \
    x2apic movbe popcnt tsc_deadline_timer aes xsave avx f16c rdrand hypervisor lahf_lm abm \
    3dnowprefetch invpcid_single ssbd ibrs ibpb stibp fsgsbase tsc_adjust bmi1 avx2 smep bmi2 erms \
    invpcid avx512f avx512dq rdseed adx smap clflushopt clwb avx512cd avx512bw avx512vl xsaveopt \
    xsavec xgetbv1 xsaves arat pku ospke md_clear arch_capabilities";
const SALT_HOME: &str = "/opt/saltstack/salt";
/// From the range for documentation, so that the master takes no real peer for this minion.
const ADDRESS: &str = "192.0.2.10";

pub fn packed(id: &str) -> Vec<u8> {
    let groups = [names(id), network(), hardware(), system(), salt()];
    let grains = groups.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect();
    pack(&Value::Object(grains), &mut Packer::new(Dialect::Raw)).finish()
}

fn names(id: &str) -> Value {
    let fqdn = format!("{id}.example.com");
    json!({
        "id": id, "host": id, "nodename": id, "localhost": id, "domain": "example.com",
        "fqdn": fqdn, "fqdns": [fqdn], "master": "salt.example.com",
        "machine_id": "5f0c2d9e7b6a4c1d8e3f9a0b1c2d3e4f", "server_id": 1_234_567_890,
    })
}

fn network() -> Value {
    let link = "fe80::5054:ff:fe12:3456";
    json!({
        "ipv4": ["127.0.0.1", ADDRESS], "ipv6": ["::1", link],
        "fqdn_ip4": [ADDRESS], "fqdn_ip6": [], "ip4_gw": "192.0.2.1", "ip6_gw": false,
        "ip_interfaces": {"lo": ["127.0.0.1", "::1"], "eth0": [ADDRESS, link]},
        "ip4_interfaces": {"lo": ["127.0.0.1"], "eth0": [ADDRESS]},
        "ip6_interfaces": {"lo": ["::1"], "eth0": [link]},
        "hwaddr_interfaces": {"lo": "00:00:00:00:00:00", "eth0": "52:54:00:12:34:56"},
        "dns": {"nameservers": ["192.0.2.53"], "search": ["example.com"], "options": []},
    })
}

fn hardware() -> Value {
    json!({
        "cpuarch": "x86_64", "cpu_model": "Intel Xeon Processor (Cascadelake)", "num_cpus": 4,
        "cpu_flags": CPU_FLAGS.split(' ').collect::<Vec<_>>(), "mem_total": 7940, "swap_total": 0,
        "virtual": "kvm", "manufacturer": "QEMU", "productname": "Standard PC (Q35 + ICH9, 2009)",
        "biosvendor": "SeaBIOS", "biosversion": "1.16.2", "biosreleasedate": "04/01/2014",
        "uuid": "5f0c2d9e-7b6a-4c1d-8e3f-9a0b1c2d3e4f", "efi": false, "num_gpus": 0, "gpus": [],
        "disks": ["vda", "vdb"], "ssds": [], "zfs_support": false,
    })
}

fn system() -> Value {
    json!({
        "kernel": "Linux", "kernelrelease": "6.1.0-25-amd64",
        "kernelversion": "#1 SMP PREEMPT_DYNAMIC Debian 6.1.106-3 (2024-08-26)",
        "kernelparams": [["BOOT_IMAGE", "/boot/vmlinuz-6.1.0-25-amd64"], ["ro", null]],
        "os": "Debian", "os_family": "Debian", "osfullname": "Debian GNU/Linux", "osarch": "amd64",
        "oscodename": "bookworm", "osfinger": "Debian-12", "osrelease": "12",
        "osmajorrelease": 12, "osrelease_info": [12], "lsb_distrib_id": "Debian GNU/Linux",
        "lsb_distrib_release": "12", "lsb_distrib_codename": "bookworm", "init": "systemd",
        "systemd": {"version": "252", "features": "+PAM +AUDIT +SELINUX +APPARMOR +SECCOMP"},
        "locale_info": {"defaultlanguage": "en_US", "defaultencoding": "UTF-8", "timezone": "UTC"},
        "path": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "shell": "/bin/sh", "ps": "ps -efHww", "cwd": "/",
    })
}

fn salt() -> Value {
    let library = format!("{SALT_HOME}/lib/python3.10");
    json!({
        "saltversion": "3006.30", "saltversioninfo": [3006, 30], "zmqversion": "4.3.4",
        "saltpath": format!("{library}/site-packages/salt"),
        "pythonexecutable": format!("{SALT_HOME}/bin/python3.10"),
        "pythonpath": [SALT_HOME, library, format!("{library}/site-packages")],
        "pythonversion": [3, 10, 14, "final", 0],
        "username": "root", "groupname": "root", "uid": 0, "gid": 0, "pid": 812,
    })
}

fn pack<'a>(value: &Value, packer: &'a mut Packer) -> &'a mut Packer {
    match value {
        Value::Null => packer.nil(),
        Value::Bool(flag) => packer.boolean(*flag),
        Value::Number(number) => packer.uint(number.as_u64().unwrap_or_default()),
        Value::String(text) => packer.text(text),
        Value::Array(items) => items.iter().fold(packer.array(items.len()), |to, it| pack(it, to)),
        Value::Object(entries) => {
            entries.iter().fold(packer.map(entries.len()), |to, (name, it)| pack(it, to.text(name)))
        }
    }
}
