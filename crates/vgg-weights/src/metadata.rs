use std::collections::BTreeMap;

use safetensors::tensor::TensorInfo;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ErrorKind;
use crate::format::CHECKSUM_KEY;

/// The string metadata in a file's header. This crate's entries are JSON values under keys prefixed
/// with `vgg.`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata(pub(crate) BTreeMap<String, String>);

impl Metadata {
    /// Adds `value` as JSON under the key `vgg.{key}`.
    ///
    /// # Panics
    /// If `value` cannot be serialized as JSON, such as a map with non-string keys.
    pub fn with(mut self, key: &str, value: &impl Serialize) -> Self {
        let json = serde_json::to_string(value).expect("`value` must be serializable as JSON");
        self.0.insert(format!("vgg.{key}"), json);
        self
    }

    /// Iterates over the keys and their JSON strings.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Deserializes the entry `vgg.{key}`. An absent entry is parsed as `null`, so use an `Option`
    /// for an optional one.
    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T, ErrorKind> {
        let key = format!("vgg.{key}");
        let json = self.0.get(&key).map_or("null", String::as_str);
        serde_json::from_str(json).map_err(|error| ErrorKind::InvalidMetadata(key, error))
    }
}

/// The wrapping sum of one CRC-32 for the metadata and one per tensor. It is independent of tensor
/// order and offsets, so it stays valid if another tool reserializes the same contents.
pub(crate) struct Checksum(u32);

impl Checksum {
    pub fn from_metadata(metadata: &Metadata) -> Self {
        let mut crc = crc32fast::Hasher::new();
        for (key, value) in metadata.0.iter().filter(|(key, _)| *key != CHECKSUM_KEY) {
            crc.update(format!("{key}\0{value}\0").as_bytes());
        }
        Self(crc.finalize())
    }

    pub fn add_tensor(&mut self, name: &str, info: &TensorInfo, bytes: &[u8]) {
        let mut crc = crc32fast::Hasher::new();
        crc.update(format!("{name}\0{}\0", info.dtype).as_bytes());
        info.shape.iter().for_each(|&size| crc.update(&(size as u64).to_le_bytes()));
        crc.update(bytes);
        self.0 = self.0.wrapping_add(crc.finalize());
    }

    /// Always eight characters, so that a header can be written before its checksum is known.
    pub fn to_hex(&self) -> String {
        format!("{:08x}", self.0)
    }
}
